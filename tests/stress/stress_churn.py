"""200 random kills and stops, with a join for each rank that is lost: no hang, no wrong sum, no two sides, no leak."""

import random

from ..comm.membership.test_churn import churn


def test_job_outlives_200_faults():
    seed = random.randrange(2**32)
    print("seed", seed)
    churn(200, seed)
