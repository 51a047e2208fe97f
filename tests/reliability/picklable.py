"""What a spawned process finds by name. It imports nothing but Pelton, so that such a process starts soon."""

import pelton as pt


@pt.jit
def doubled(x):
    return x * 2


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @pt.jit
    def scaled(self, x):
        return x * self.factor


class Running:
    def __init__(self, session):
        self.session = session

    def __call__(self, x):
        return self.session.run(None, {"input": x.numpy()})


@pt.no_grad()
def call(function, x):
    return function(x)
