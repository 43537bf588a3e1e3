"""Give job classes the services that their constructors name."""

import inspect
import logging

import callq

SERVICES = {"log": logging.getLogger("shop")}


@callq.filter("callq/instance")
def build(default, cls):
    wanted = {name: SERVICES[name] for name in inspect.signature(cls).parameters if name in SERVICES}
    return cls(**wanted) if wanted else default
