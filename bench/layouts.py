"""Parallel layouts for ranks on one machine, and `moiety plan`'s estimates for them."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

ON_THIS_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "UCX_TLS": "self,sm",
}


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    ep: int = 1
    pp: int = 1
    zero: int = 1
    recompute: bool = False

    @property
    def keys(self) -> dict[str, int]:
        return {"ep": self.ep, "pp": self.pp, "zero": self.zero, "recompute": self.recompute}


def plan_for(moiety: Path, run: Path, layout: Layout) -> dict[str, float]:
    plan = subprocess.check_output([moiety, "plan", run, f"--ranks={layout.ranks}", "--json"])
    rows: list[dict[str, float]] = json.loads(plan)["layouts"]
    return next(row for row in rows if layout.keys.items() <= row.items())
