"""`pendra-vllm clear`: prints what was erased, and where it looked."""

import json

from ..ipc import protocol as p
from ..ipc.home import Home
from ..rules.units import printable, show_size


def show(home: Home, request: p.Clear, result: p.Cleared, as_json: bool) -> None:
    if as_json:
        names = ("ram_bytes", "disk_bytes", "folders", "pools", "problems")
        print(json.dumps({"home": str(home.path)} | {n: getattr(result, n) for n in names}))
        return
    if result.ram_bytes or result.disk_bytes:
        disk = show_size(result.disk_bytes, decimal=True)
        print(f"Erased {show_size(result.ram_bytes)} from RAM and {disk} from disk.")
    elif not result.problems:
        print("There were no copies." if request.takes_all else "No copies match.")
    places = [f"the home {home.path}", *result.folders, *(f"the pool of {x}" for x in result.pools)]
    print("Looked in:", *(f"  {printable(place)}" for place in places), sep="\n")
