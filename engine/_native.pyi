WAIT_FOR_FLAG: int
WRITE_FLAG: int

def flag_token(flag: int, /) -> int: ...
