"""`pendra-vllm clear`: prints what was erased, or would be, and where it looked."""

import json

from ..admin import inventory, shared
from ..ipc import protocol as p
from ..ipc.home import Home
from ..rules.units import printable, show_in_tiers
from .ls import print_groups


def show(home: Home, request: p.Clear, result: p.Cleared, as_json: bool, dry: bool = False) -> None:
    store = shared.address(home)
    if as_json:
        names = ("ram_bytes", "disk_bytes", "shared_blocks", "folders", "pools", "problems")
        facts = {
            "home": str(home.path),
            "dry_run": dry,
            "remains_in": None if request.shared else store,
        }
        print(json.dumps(facts | {name: getattr(result, name) for name in names}))
        return
    if sizes := show_in_tiers(result.ram_bytes, result.disk_bytes):
        print(f"It would erase {sizes}. Nothing was erased." if dry else f"Erased {sizes}.")
    elif not (result.problems or result.shared_blocks):
        print("There were no copies." if request.takes_all else "No copies match.")
    if store and request.shared:
        blocks = "It would erase what matches" if dry else f"Erased {result.shared_blocks:,} blocks"
        print(
            f"{blocks} in the shared store. Other hosts' own copies stay, and may be shared again."
        )
    elif store and not request.spared:
        where = ", where that model is served" if request.model_names else ""
        how = f"--shared erases those too{where}"
        print(f"Copies remain in the shared store at {printable(store)}: {how}.")
    places = [f"the home {home.path}", *result.folders, *(f"the pool of {x}" for x in result.pools)]
    print("Looked in:", *(f"  {printable(place)}" for place in places), sep="\n")


def rehearse(home: Home, request: p.Clear, as_json: bool) -> None:
    found = inventory.fetch(home, request)
    ram, disk = (sum(x.size for x in found.rows if x.tier == tier) for tier in ("ram", "disk"))
    result = p.Cleared(ram, disk, folders=found.folders)
    if not as_json:
        print_groups(inventory.groups(home, found))
    show(home, request, result, as_json, dry=True)
