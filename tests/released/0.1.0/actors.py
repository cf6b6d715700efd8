import numpy as np


def count(end):
    yield from (np.full(3, number, np.float32) for number in range(end))


def fork(x):
    return {"look": x, "keep": x}


def is_even(x):
    return int(x[0] % 2 == 0)


def switch(x, even):
    return [x] * even


def select(rows):
    return int(rows[0][0]) if len(rows) else 0


class Total:
    def fire(self, value, before):
        return before + value


def show(x):
    return x
