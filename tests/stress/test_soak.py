from tests.stress.soak import soak


def test_a_short_soak():
    happened, _ = soak(seconds=15, seed=1)
    assert happened.keys() >= {"answered", "left midway", "dawdled", "gRPC answered", "/sleep", "subscriber restarts"}
