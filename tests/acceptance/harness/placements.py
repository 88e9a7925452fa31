"""The ways in which ranks can sit in processes and on GPUs."""

import dataclasses

import pytest

SIMULATED_GPUS = 9


@dataclasses.dataclass(frozen=True)
class Placement:
    backend: str  # "host", "simulator" or "gpu"
    name: str
    per_process: int = 1  # ranks in a process, as threads
    devices: str = "one"  # "one" for all, or a GPU for each rank: "own", "shuffled" or "visible"; or "paired"
    mps: bool = False
    peer_access: bool = True  # COVEY_PEER_ACCESS
    linked: bool = True  # whether the simulated GPUs can map each other
    default_stream: bool = False
    driven: bool = False  # one thread makes the calls of all ranks; only the property test can do that

    def __str__(self):
        return f"{self.backend}-{self.name}"

    @property
    def is_gpu(self):
        return self.backend != "host"

    @property
    def takes_turns(self):
        return self.is_gpu and self.devices in ("one", "paired") and self.per_process < ALL and not self.mps

    def gpu_of(self, rank, gpus):
        if self.devices == "shuffled":
            return (7 * rank + 2 if gpus == SIMULATED_GPUS else -1 - rank) % gpus
        return {"one": 0, "paired": rank // 2}.get(self.devices, rank) % gpus


ALL = 1 << 16
HOST = {
    "processes": {},
    "threads": {"per_process": ALL},
    "mixed": {"per_process": 2},
    "driven": {"per_process": ALL, "driven": True},
}
GPU = {
    "mps": {"mps": True},
    "turns": {},
    "threads": {"per_process": ALL},
    "default-stream": {"per_process": ALL, "default_stream": True},
    "driven": {"per_process": ALL, "driven": True},
    "mixed": {"per_process": 2},
    "mixed-mps": {"per_process": 2, "mps": True},
    "unmapped-mps": {"mps": True, "peer_access": False},
    "unmapped-turns": {"peer_access": False},
    "unmapped-threads": {"per_process": ALL, "peer_access": False},
    "own": {"devices": "own"},
    "own-threads": {"devices": "own", "per_process": ALL},
    "own-driven": {"devices": "own", "per_process": ALL, "driven": True},
    "own-unlinked": {"devices": "own", "linked": False},
    "shuffled": {"devices": "shuffled"},
    "visible": {"devices": "visible"},
    "paired": {"devices": "paired", "per_process": 3},
}


def placed(host="", simulator="", gpu=""):
    """Runs a test in each placement that is named for each backend. "all" names every one."""
    chosen = []
    for backend, names, table in (("host", host, HOST), ("simulator", simulator, GPU), ("gpu", gpu, GPU)):
        for name in table if names == "all" else names.split():
            placement = Placement(backend, name, **table[name])
            chosen.append(pytest.param(placement, id=str(placement), marks=[pytest.mark.gpu] * (backend == "gpu")))
    return pytest.mark.parametrize("placement", chosen)


# One placement for each way in which ranks wait for each other.
everywhere = placed(host="processes threads", simulator="own turns threads", gpu="mps turns threads")
on_gpus = placed(simulator="own turns threads", gpu="mps turns threads")
