"""A plan as text, in which form the supervisor passes it on without reading it."""

import base64
import pickle

from dask_agent.plan.model import Plan


def pack_plan(plan: Plan) -> str:
    return base64.b64encode(pickle.dumps(plan)).decode()


def unpack_plan(packed: str) -> Plan:
    plan: Plan = pickle.loads(base64.b64decode(packed))
    return plan
