"""The shared tier on each real store."""

import time

from pendra_vllm.rules.settings import resolve
from pendra_vllm.tiers.keyring import Keyring
from pendra_vllm.tiers.shared.store import SharedStore

from .rigs import Rig


class SharedRig(Rig):
    is_local = False

    def __init__(self, server, key_file=None, ttl="1h", url=None):
        super().__init__(server.network.__enter__)
        self.server, self._key_file, self._keyring = server, key_file, Keyring(self.context)
        named = {"shared": url or server.url, "key_file": str(key_file or "none"), "ttl": ttl}
        self._settings, self.store = resolve({}, named), SharedStore(self.context, self._keyring)
        self.failing, self.hanging = server.cut_off, server.frozen
        self.recover()

    def govern(self):
        self._keyring.follow(self._key_file)
        self.store.govern(self._settings)

    def look_up(self, layout, keys):
        """As a request does, which knows its salt."""
        for salt in (b"", b"salt", b"acme"):
            self.store.find(layout, salt, keys, (done := [None]).clear)
            self.until(lambda done=done: not done)
            if any(self.store.contains(layout.namespace, keys)):
                return

    def recover(self):
        self.until(lambda: time.sleep(0.01) or self.store.round_trip is not None, speed=0.03)

    def at_rest(self):
        return b"".join(self.server.objects().values())

    def flip_a_byte(self):
        for name, value in self.server.objects().items():
            self.server.put(name, value[:-1] + bytes([value[-1] ^ 1]))

    def close(self):
        self.store.govern(resolve({}, {}))
        super().close()
