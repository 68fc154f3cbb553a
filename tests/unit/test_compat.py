"""A vLLM that differs in what we rely on is refused, by name."""

import pytest

from pendra_vllm.engine.compat.wraps import Mismatch, require_overridden, wrap


def core():
    class Core:
        def sleep(self, level=1, mode="abort"):
            return level, mode

    return Core


def test_a_wrap_is_made_once():
    kind = core()
    for _ in range(2):
        wrap(kind, "sleep")(lambda original, self, level, *rest: original(self, level + 1, *rest))
    assert kind().sleep(1) == (2, "abort")


@pytest.mark.parametrize(
    ("name", "wrapper", "named"),
    [
        ("nap", lambda original, *rest: None, "Core.nap is missing"),
        ("sleep", lambda original, self, level: None, r"Core.sleep takes \(level, mode\)"),
        ("sleep", lambda original, self, mode, *rest: None, r"Core.sleep takes \(level, mode\)"),
    ],
)
def test_a_wrap_that_does_not_fit_is_refused(name, wrapper, named):
    with pytest.raises(Mismatch, match=named):
        wrap(core(), name)(wrapper)


def test_another_plugins_wrap_is_no_mismatch():
    kind = type("Core", (), {"sleep": lambda self, *args, **kwargs: args})
    wrap(kind, "sleep")(lambda original, self, level: original(self, level + 1))
    assert kind().sleep(1) == (2,)


def test_an_override_that_would_never_be_called_is_refused():
    ours = type("Ours", (core(),), {"_sleep": lambda self: None, "sleep": lambda self, level: None})
    for name, named in (("_sleep", "is missing"), ("sleep", "takes")):
        with pytest.raises(Mismatch, match=f"Core.{name} {named}"):
            require_overridden(ours, name)


@pytest.mark.slow
def test_a_wrap_reaches_a_ray_actor_whose_class_came_first():
    ray = pytest.importorskip("ray")

    class Base:
        def step(self, count):
            return count

    class Actor(Base):
        pass

    actor = ray.remote(Actor).__ray_metadata__.modified_class()
    called_remotely = actor.step  # Ray looks each method up once.
    wrap(Base, "step")(lambda original, self, count: original(self, count) + 1)
    assert actor.step(1) == called_remotely(1) == 2
