"""Workers' log records reach the caller's logging."""

import logging

from support.ranks import TIMEOUT, job


def talk(worker):
    logger = logging.getLogger("wan_sp.talk")
    logger.info("All %s.", "agree", extra={"unpicklable": lambda: None})
    logger.warning("Rank %d at 100%%.", worker.mesh.sp.rank)


def fail_softly(worker):
    try:
        raise ValueError("the cause")
    except ValueError:
        logging.getLogger("a_library").exception("Went on.")


def records(caplog, pool, function):
    caplog.clear()
    pool.submit(*job(function)).result(TIMEOUT)
    return sorted((x.name, x.levelname, x.getMessage()) for x in caplog.records)


def test_the_callers_levels_apply_and_what_all_ranks_say_is_logged_once_each_time(ranks, caplog):
    warnings = [("wan_sp.talk", "WARNING", f"Rank {rank} at 100%.") for rank in range(2)]
    assert records(caplog, ranks(2).pool, talk) == warnings
    assert sorted(x.rank for x in caplog.records) == [0, 1]
    caplog.set_level(logging.INFO, "wan_sp")
    for _ in range(2):
        assert records(caplog, ranks(2).pool, talk) == [("wan_sp.talk", "INFO", "All agree."), *warnings]


def test_a_librarys_record_keeps_its_traceback(ranks, caplog):
    ((name, level, text),) = records(caplog, ranks(2).pool, fail_softly)
    assert (name, level) == ("a_library", "ERROR")
    assert text.startswith("Went on.\nTraceback")
    assert text.endswith("ValueError: the cause")
