from edgenet.agent.sinks.missed_events import BOOT_MS, MissedEvents


def told(*steps):
    """What Home Assistant is sent again when it comes online after these steps. A word that is no step is an event."""
    missed, now_ms = MissedEvents(), 0
    for step in steps:
        if step == "reached":
            missed.broker_reached(now_ms)
        elif step == "offline":
            missed.went_offline(is_retained=False)
        elif step == "online":
            missed.came_online(now_ms)
        elif step == "later":
            now_ms += 2 * BOOT_MS
        else:
            missed.sent("events", step.encode(), now_ms)
    return [payload.decode() for _, payload in missed.came_online(now_ms)]


def test_only_what_home_assistant_cannot_have_heard_is_repeated():
    assert told("reached", "a") == ["a"]
    assert told("reached", "a", "online", "b") == []
    assert told("reached", "a", "offline", "b", "later", "reached", "c") == ["b", "c"]
    assert told("reached", "a", "reached", "b") == ["b"]
    assert told("reached", "reached", "a", "reached", "b") == ["a", "b"]
    assert told("reached", "offline", "reached", "a", "offline", "b") == ["b"]
    assert told("reached", "a", "later") == []
