# prometheus --config.file prometheus.yml
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: vllm
    static_configs:
      - targets: ["localhost:8000"]
    relabel_configs:
      # The servers of one host share its RAM and disk tiers, so those series are taken by host.
      - source_labels: [__address__]
        regex: "(.+):\\d+"
        target_label: host
