"""`hetccl run`: a launcher here, an agent on each host, and a wrapper round each rank."""
