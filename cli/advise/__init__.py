"""`hetccl advise`: ranks the ways to train a model on a described cluster."""
