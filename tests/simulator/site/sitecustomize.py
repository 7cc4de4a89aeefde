"""Python imports this at start-up, which puts the simulated card into programs that are launched unchanged."""

from tests.simulator import install

install()
