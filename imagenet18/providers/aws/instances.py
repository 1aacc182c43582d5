"""EC2's NVIDIA types, for plans made offline. A launch asks the API, and takes any other too."""

from dataclasses import dataclass

TABLE_DATE = "2026-07-20"  # of the prices: Linux, on demand, us-east-1
RETIRED = ("p3.2xlarge", "p3.8xlarge", "p3.16xlarge")
NEAREST_8_GPU_TYPE = "p4d.24xlarge"


@dataclass(frozen=True)
class InstanceType:
    name: str
    gpus: int
    gpu: str
    vcpus: int
    gbit: float
    efa_cards: int
    store_gb: int
    usd_per_hour: float | None  # None if no price on demand was found
    architecture: str = "x86_64"


INSTANCE_TYPES = {
    row.name: row
    for row in (
        InstanceType("p3.2xlarge", 1, "V100", 8, 10, 0, 0, 3.06),
        InstanceType("p3.8xlarge", 4, "V100", 32, 10, 0, 0, 12.24),
        InstanceType("p3.16xlarge", 8, "V100", 64, 25, 0, 0, 24.48),
        InstanceType("p3dn.24xlarge", 8, "V100", 96, 100, 1, 1800, 31.212),
        InstanceType("p4d.24xlarge", 8, "A100", 96, 400, 4, 8000, 21.957642),
        InstanceType("p4de.24xlarge", 8, "A100", 96, 400, 4, 8000, 27.44705),
        InstanceType("p5.4xlarge", 1, "H100", 16, 100, 1, 3800, 6.88),
        InstanceType("p5.48xlarge", 8, "H100", 192, 3200, 32, 30400, 55.04),
        InstanceType("p5e.48xlarge", 8, "H200", 192, 3200, 32, 30400, None),
        InstanceType("p5en.48xlarge", 8, "H200", 192, 3200, 16, 30400, 63.296),
        InstanceType("p6-b200.48xlarge", 8, "B200", 192, 3200, 8, 30400, 113.9328),
        InstanceType("p6-b300.48xlarge", 8, "B300", 192, 6400, 16, 30400, 142.416),
        InstanceType("g4dn.xlarge", 1, "T4", 4, 25, 0, 125, 0.526),
        InstanceType("g4dn.12xlarge", 4, "T4", 48, 50, 1, 900, 3.912),
        InstanceType("g4dn.metal", 8, "T4", 96, 100, 1, 1800, 7.824),
        InstanceType("g5.xlarge", 1, "A10G", 4, 10, 0, 250, 1.006),
        InstanceType("g5.12xlarge", 4, "A10G", 48, 40, 1, 3800, 5.672),
        InstanceType("g5.48xlarge", 8, "A10G", 192, 100, 1, 7600, 16.288),
        InstanceType("g6.xlarge", 1, "L4", 4, 10, 0, 250, 0.8048),
        InstanceType("g6.12xlarge", 4, "L4", 48, 40, 1, 3760, 4.6016),
        InstanceType("g6.24xlarge", 4, "L4", 96, 50, 1, 3760, 6.6752),
        InstanceType("g6.48xlarge", 8, "L4", 192, 100, 1, 7520, 13.3504),
        InstanceType("g6e.xlarge", 1, "L40S", 4, 20, 0, 250, 1.861),
        InstanceType("g6e.12xlarge", 4, "L40S", 48, 100, 1, 3800, 10.49264),
        InstanceType("g6e.24xlarge", 4, "L40S", 96, 200, 2, 3800, 15.06559),
        InstanceType("g6e.48xlarge", 8, "L40S", 192, 400, 4, 7600, 30.13118),
        InstanceType("g7.2xlarge", 1, "RTX PRO 4500", 8, 60, 0, 440, None),
        InstanceType("g7.24xlarge", 4, "RTX PRO 4500", 96, 350, 1, 3800, None),
        InstanceType("g7.48xlarge", 8, "RTX PRO 4500", 192, 700, 2, 7600, 28.51328),
        InstanceType("g7e.2xlarge", 1, "RTX PRO Server 6000", 8, 50, 0, 1900, 3.36312),
        InstanceType("g7e.24xlarge", 4, "RTX PRO Server 6000", 96, 800, 2, 7600, 16.57216),
        InstanceType("g7e.48xlarge", 8, "RTX PRO Server 6000", 192, 1600, 4, 15200, 33.14432),
    )
}
