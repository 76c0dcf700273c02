"""`hetccl run`: a launcher in this terminal, an agent on each host, and a wrapper round each rank."""
