"""The jobs of `bench/gpu`, in priority order. A job is one process: one subject in one library."""

from typing import NamedTuple

_LIBRARY_PACKAGES = {
    "cuequivariance": ("cuequivariance_torch", "cuequivariance_ops_torch"),
    "openequivariance": ("openequivariance",),
    "openequivariance-atomic": ("openequivariance",),
    "lunaequivariance": ("LunaEquivariance",),
}
_HOST_PACKAGES = {"sevennet-0": "sevenn", "mace-medium": "mace"}
_PRODUCTS = ("mace-medium", "sevennet-0", "mace-large", "nequip-large", "mace-small", "odd-widths")


class Job(NamedTuple):
    """`bench.gpu_jobs.<family>.create_workloads(*arguments, library, settings)` defines it."""

    family: str
    arguments: tuple[str, ...]
    library: str

    @property
    def subject(self) -> str:
        return "/".join((self.family, *self.arguments))

    @property
    def name(self) -> str:
        return f"{self.subject}/{self.library}"

    @property
    def packages(self) -> tuple[str, ...]:
        """The optional packages that the job imports."""
        host_packages = (_HOST_PACKAGES[self.arguments[0]],) if self.family == "host" else ()
        return host_packages + _LIBRARY_PACKAGES.get(self.library, ())


def is_gcomp(library: str) -> bool:
    return library.startswith("gcomp")


def _create_jobs(subjects: list[str], *libraries: str) -> list[Job]:
    paths = [subject.split("/") for subject in subjects]
    return [Job(family, tuple(arguments), library) for family, *arguments in paths for library in libraries]


def list_jobs() -> list[Job]:
    """gcomp's jobs compile longest, so in each tier they start before their peers."""
    products = [f"point/{name}" for name in _PRODUCTS]
    host_forces, host_training = (
        [f"host/{h}/{mode}" for h in _HOST_PACKAGES] for mode in ("forces", "training")
    )
    nequip, mace = ([f"spec/{name}/{mode}" for mode in ("forces", "training")] for name in ("nequip", "mace"))
    precisions = ("float32", "tf32", "bfloat16")
    main_lattices = [f"lattice/p4m-32/{precision}" for precision in precisions]
    other_lattices = [
        *(f"lattice/{model}/{precision}" for model in ("resnet", "p4m-64") for precision in precisions),
        *(
            f"lattice/{model}/{precision}"
            for model in ("p432-8", "p4-64", "p4m-45")
            for precision in precisions[:2]
        ),
    ]
    return [
        *_create_jobs([*products[:2], *nequip, *host_forces, *main_lattices], "gcomp"),
        *_create_jobs([*products[:2], *host_forces], "cuequivariance"),
        *_create_jobs(main_lattices, "cudnn"),
        *_create_jobs([*products[2:4], *host_training, *mace], "gcomp"),
        *_create_jobs([*products[2:4], *host_training], "cuequivariance"),
        *_create_jobs(host_forces, "gcomp-tabulated", "e3nn", "openequivariance"),
        *_create_jobs([*main_lattices, *products[:2]], "gcomp-tuned"),
        *_create_jobs(other_lattices, "gcomp", "cudnn"),
        *_create_jobs(products[4:], "gcomp", "cuequivariance"),
        *_create_jobs([*nequip, *mace], "cuequivariance", "e3nn"),
        *_create_jobs(host_training, "e3nn", "openequivariance"),
        *_create_jobs(products, "openequivariance", "openequivariance-atomic"),
        *_create_jobs(products[-1:], "e3nn"),
        # It compiles for minutes.
        *_create_jobs(products, "lunaequivariance"),
    ]
