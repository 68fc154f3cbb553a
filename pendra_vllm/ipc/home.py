"""The home folder: the settings file, the socket and the keeper's records. Its methods block."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from ..rules import settings as rules
from ..rules.settings import HOME_VARIABLE, Settings, SettingsError

MAX_SETTINGS_BYTES = 64 * 1024
NO_SETTINGS = "# Every setting has its default.\n"  # A blank file would look like an accident.
NO_KEEPER = (FileNotFoundError, NotADirectoryError, ConnectionRefusedError)
_CACHE_DIR = rules.DEFINITIONS["cache_dir"].variable
# TOML wants quotes around `ttl = 8s` and `ram = 30%`; people don't type them.
_BARE_VALUE = re.compile(r"""^([ \t]*[\w-]+[ \t]*=[ \t]*)([^\s"'#].*?)([ \t]+#.*|[ \t]*)$""", re.M)


class UnwritableHome(OSError):
    pass


@cache
def host_id() -> str:
    """Differs on hosts that share a home. A host's containers agree on it, but not under gVisor."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def own_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """With their paths made absolute: the keeper has another working directory."""
    variables = rules.pick_variables(environ)
    if _CACHE_DIR in variables:
        folders = rules.parse_value("cache_dir", variables[_CACHE_DIR], _CACHE_DIR)
        variables[_CACHE_DIR] = rules.show_folders(folder.absolute() for folder in folders)

    if (name := rules.DEFINITIONS["key_file"].variable) in variables:
        file = rules.parse_value("key_file", variables[name], name)
        variables[name] = str(file.absolute() if isinstance(file, Path) else file)
    return variables


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{host_id()}.new")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text.encode())
        with contextlib.suppress(FileNotFoundError, PermissionError):
            old = path.stat()  # So that a change made as root doesn't lock its owner out.
            os.fchmod(file.fileno(), old.st_mode & 0o777)
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Raises BlockingIOError if it would have to wait, and may not."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # Or a child that was forked meanwhile would keep it.
        os.close(fd)


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _short(name: bytes) -> str:
    return hashlib.sha256(name).hexdigest()[:16]


def _parse(text: str) -> tomlkit.TOMLDocument:
    def quote(line: re.Match[str]) -> str:
        return line[1] + tomlkit.string(line[2]).as_string() + line[3]

    try:
        return tomlkit.parse(_BARE_VALUE.sub(quote, text))
    except TOMLKitError as error:
        raise SettingsError(f'{error}. Each line should read like ttl = "24h".') from error


@lru_cache(1)  # The keeper reads the file five times a second, and parsing is slow.
def _entries(text: str) -> tuple[tuple[str, object], ...]:
    return tuple(_parse(text).unwrap().items())


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> "Home":
        text = rules.unquote(environ.get(HOME_VARIABLE, "")) or "~/.pendra"
        return cls(Path(os.path.expanduser(text)).absolute())

    @property
    def settings_file(self) -> Path:
        return self.path / "kv-settings.toml"

    @property
    def state(self) -> Path:
        """The home may be the `pendra` program's too, so our records keep to one subfolder."""
        return self.path / "kv-state"

    @property
    def log_file(self) -> Path:
        return self.state / "keeper.log"

    @property
    def lock_file(self) -> Path:
        return self.state / f"keeper-{host_id()}.lock"

    @property
    def start_lock(self) -> Path:
        return self.state / "start.lock"

    @property
    def socket_file(self) -> Path:
        """A keeper that stops in good order removes it."""
        return self.state / f"keeper-{host_id()}.sock"

    def create(self) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self.state.mkdir(0o700, exist_ok=True)
            if not os.access(self.state, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise UnwritableHome(
                f"{self.path} can't be written to ({error.strerror}). "
                f"Point {HOME_VARIABLE} at a folder that can"
            ) from error

    @contextlib.contextmanager
    def socket_address(self, file: Path | None = None) -> Iterator[str]:
        """Through a descriptor, since a socket's path may be only 107 bytes long."""
        fd = os.open(self.state, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/{(file or self.socket_file).name}"
        finally:
            os.close(fd)

    def connect(self, timeout: float) -> socket.socket:
        """To this host's keeper, whatever its `host_id`: another host's socket refuses us."""
        try:
            return self._connect(self.socket_file, timeout)
        except NO_KEEPER:
            for file in sorted(self.state.glob("keeper-*.sock")):
                with contextlib.suppress(*NO_KEEPER, PermissionError):
                    return self._connect(file, timeout)
            raise

    def _connect(self, file: Path, timeout: float) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as client, self.socket_address(file) as address:
            client.settimeout(timeout)
            client.connect(address)
            client.settimeout(None)
            return client.dup()

    def has_keeper(self) -> bool:
        """By its lock, which shows it also while its socket is gone."""
        # Under the start lock, or our look could make a keeper that starts take us for another.
        with contextlib.suppress(OSError), locked(self.start_lock):
            return _is_locked(self.lock_file)
        return False

    def engine_file(self, engine_id: str) -> Path:
        """A running engine keeps it locked, so that `clear` knows of one with no keeper."""
        return self.state / f"engine-{host_id()}-{_short(engine_id.encode())}.lock"

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around a worker's start, so that `clear --stale` knows of an engine on its way."""
        self.create()
        with locked(file := self.state / f"starting-{host_id()}-{secrets.token_hex(8)}.lock"):
            file.write_text(str(os.getpid()))
            yield
            file.unlink(missing_ok=True)

    def running_engines(self, kind: str = "engine") -> dict[Path, str]:
        """The file of each, and its pid. Those of engines that were killed are deleted."""
        found = {}
        for file in self.state.glob(f"{kind}-{host_id()}-*.lock"):
            with contextlib.suppress(FileNotFoundError):
                if _is_locked(file):
                    found[file] = file.read_text()
                else:
                    file.unlink()
        return found

    def key_file(self, settings: Settings) -> Path | None:
        return self.path / settings.key_file if isinstance(settings.key_file, Path) else None

    def shared_record(self) -> tuple[bytes, Callable[[str], None]]:
        """The erasures that shared stores still owe, and how to save them."""
        path = self.state / "shared-stores.json"
        return path.read_bytes() if path.exists() else b"", partial(write_atomically, path)

    def folder_record(self, folder: Path) -> Path:
        return self.state / f"folder-{_short(bytes(folder))}"

    def cache_dirs(self, settings: Settings) -> list[Path]:
        return [self.path / folder for folder in settings.cache_dir]

    def settings(self, variables: Mapping[str, str]) -> Settings:
        return rules.resolve(variables, self.read_file())

    def read_file(self) -> dict[str, str]:
        return self.read_file_if_any() or {}

    def read_file_if_any(self) -> dict[str, str] | None:
        """The file's settings as text, all of them checked. None if it is missing or blank."""
        values: dict[str, str] = {}
        try:
            if not (text := self._read_text()).strip():
                return None
            for name, value in _entries(text):
                key = rules.key_named(name)
                if key in values:
                    raise SettingsError(f"{key} is set twice.")
                if not isinstance(value, str):
                    raise SettingsError(f"{key} takes {rules.DEFINITIONS[key].takes}.")
                rules.parse_value(key, values.setdefault(key, value))
        except SettingsError as error:
            raise SettingsError(f"{self.settings_file}: {error}") from error
        return values

    def _read_text(self) -> str:
        try:
            if self.settings_file.stat().st_size > MAX_SETTINGS_BYTES:
                raise SettingsError(f"it is over {MAX_SETTINGS_BYTES // 1024} KiB.")
            return self.settings_file.read_text(encoding="utf-8-sig")
        except OSError as error:
            # A link that leads nowhere is no empty file: its target may have said `no disk`.
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            if is_absent and not self.settings_file.is_symlink():
                return ""
            hint = "" if os.access(self.path, os.X_OK) else f" {HOME_VARIABLE} sets the home."
            raise SettingsError(f"it can't be read: {error.strerror}.{hint}") from error
        except UnicodeError as error:
            raise SettingsError("it isn't UTF-8 text. Save it as UTF-8.") from error

    def names_in_file(self) -> set[str]:
        return set(map(rules.normal_name, _parse(self._read_text())))

    def write_setting(self, key: str, text: str | None, vanished: Mapping[str, str] = {}) -> None:
        """None unsets it. Comments stay, and so does what another writer has just set.

        A file that is missing or blank begins again with the `vanished` settings.
        """
        self.create()
        with locked(self.state / "settings.lock"):
            try:
                old = self._read_text()
                document = _parse(old.removeprefix(NO_SETTINGS))
            except SettingsError as error:
                raise SettingsError(f"{self.settings_file}: {error}") from error
            document.update({} if old.strip() else vanished)
            names = [name for name in document if rules.normal_name(name) == key]
            for name in names if text is None else names[1:]:
                del document[name]
            if text is not None:
                document[names[0] if names else key] = tomlkit.string(text)
            content = tomlkit.dumps(document).lstrip() or NO_SETTINGS
            write_atomically(self.settings_file.resolve(), content)
