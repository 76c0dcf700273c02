# Two servers of 8 H100s in one site, and two of 8 MI300Xs in another, joined by 10 Gb/s.
# The rates are nominal. Nothing here was measured.
hetccl: 1
levels:
  - {name: site, gbps: 10, latency_us: 5000}
hosts:
  - names: h100-[1-2]
    site: east
    vendor: nvidia
    devices: 8
    fabric: {gbps: 3600}
    nics:
      - names: mlx5_[0-7]
        gbps: 400
  - names: mi300x-[1-2]
    site: west
    vendor: amd
    devices: 8
    fabric: {gbps: 3584}
    nics:
      - names: mlx5_[0-7]
        gbps: 400
