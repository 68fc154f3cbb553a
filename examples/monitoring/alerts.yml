groups:
  - name: pendra-vllm
    rules:
      - alert: PendraKeeperDown
        expr: min by (host) (pendra_kv_keeper_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} serves uncached: its keeper doesn't answer."
          description: Run `pendra-vllm doctor` there.

      - alert: PendraEngineUncached
        expr: pendra_kv_uncached == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves uncached: {{ $labels.why }}."
          description: See that engine's log, and restart it.

      # A tier that is off by choice has no limit, and stays quiet once the hour has passed.
      - alert: PendraTierDown
        expr: >
          max by (host, tier) (pendra_kv_tier_up{tier!="gpu"}) == 0
          and max by (host, tier) (max_over_time(pendra_kv_limit_bytes[1h])) > 0
          and on (host) min by (host) (pendra_kv_keeper_up) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier on {{ $labels.host }} has stopped working."
          description: "`pendra-vllm status` there says why."

      - alert: PendraSharedStoreDown
        expr: max by (host) (pendra_kv_tier_up{tier="shared"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} can't use the shared store."
          description: "`pendra-vllm doctor` there says why."

      - alert: PendraDiskErrors
        expr: max by (host, kind) (increase(pendra_kv_disk_errors_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The cache's drive on {{ $labels.host }} gives {{ $labels.kind }} errors."

      - alert: PendraLoadsFailing
        expr: >
          sum by (instance) (rate(pendra_kv_load_failures_total[15m]))
          > 0.05 * sum by (instance) (rate(pendra_kv_hits_total{tier!="gpu"}[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, over 5% of loads fall back to computing."

      - alert: PendraReuseLostToDivergence
        expr: >
          sum by (instance) (rate(pendra_kv_divergence_lost_tokens_total[30m]))
          > 0.1 * sum by (instance) (rate(vllm:prompt_tokens_total[30m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} computes over 10% of its prompt tokens again for nothing."
          description: Something changes early in the prompts. `pendra-vllm explain` shows what.

      - alert: PendraReuseLostForRoom
        expr: >
          sum by (instance, reason) (rate(pendra_kv_missed_tokens_total{reason=~"evicted|expired|not_saved"}[30m]))
          > on (instance) group_left 0.1 * sum by (instance) (rate(vllm:prompt_tokens_total[30m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} computes over 10% of its prompt tokens again: {{ $labels.reason }}."
          description: "`pendra-vllm advise` there says whether more RAM or disk would pay. For expired, raise ttl."

      - alert: PendraHeldButUnused
        expr: >
          sum by (instance, reason) (rate(pendra_kv_missed_tokens_total{reason=~"incompatible|declined|load_failed|unavailable"}[30m]))
          > on (instance) group_left 0.1 * sum by (instance) (rate(vllm:prompt_tokens_total[30m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't use its cache for over 10% of its prompt tokens: {{ $labels.reason }}."
          description: "`pendra-vllm status` and `pendra-vllm ls` there say why."
