"""The scheduler and the ring allocator, driven through any order of events."""

import random

import pytest

from mploader.graph.measuring.chunk_sizing import TURN_SECONDS
from mploader.runtime.pool.worker import Worker
from mploader.runtime.scheduler import TURNS_PER_WORKER, Scheduler
from mploader.runtime.task import Stage, Task
from mploader_workers.transport.ring import Ring


@pytest.mark.parametrize(("turn_cost", "workers"), [(0.0002, 128), (0.0015, 32)])
def test_many_workers_take_longer_turns_however_many_cores_there_are(turn_cost, workers):
    scheduler = Scheduler(budget=200, cores=256, turn_cost=turn_cost)
    scheduler.resize(2)
    assert scheduler.turn_seconds == TURN_SECONDS
    scheduler.resize(workers)
    assert workers / scheduler.turn_seconds * turn_cost == pytest.approx(0.25)


@pytest.mark.seeds(60)
def test_every_task_is_read_whole_and_the_budget_holds(seed):
    rng = random.Random(seed)
    size, workers = rng.choice([1, 30, 500]), rng.randint(1, 4)
    scheduler, stage = Scheduler(budget=200), Stage()
    scheduler.resize(workers)
    for worker in range(workers):
        scheduler.add(Worker(worker, 0))
    turns = {Task(stage, None): rng.randint(1, 6) for _ in range(16)}
    for task in turns:
        scheduler.submit(task)
    made, taken = dict.fromkeys(turns, 0), dict.fromkeys(turns, 0)
    wanted, next_worker = rng.choice(list(turns)), workers
    for _ in range(20_000):
        scheduler.elapse(1)
        scheduler.assign()
        assert all(len(each.turns) <= TURNS_PER_WORKER for each in scheduler.workers.values())
        assert stage.held_bytes <= 200 + size
        worker, event = rng.choice(list(scheduler.workers.values())), rng.random()
        if event < 0.03:
            scheduler.remove(worker)
            scheduler.add(Worker(next_worker, 0))
            next_worker += 1
        elif event < 0.6 and worker.turns:
            task = worker.turns[0]
            scheduler.end_turn(worker, task)
            if scheduler.is_live(task):
                made[task] += 1
                scheduler.deliver(task, made[task], size, 0.0)
                if made[task] == turns[task]:
                    scheduler.finish(task)
        elif (result := scheduler.read(wanted)) is not None:
            taken[wanted] += 1
            assert result == taken[wanted]
            if not (left := [task for task in turns if taken[task] < turns[task]]):
                break
            wanted = rng.choice(left)
    assert taken == turns
    assert (stage.held_bytes, stage.unread, stage.unstarted, stage.awaited) == (0, 0, 0, 0)


@pytest.mark.parametrize(("seconds", "window"), [(0.1, 4), (0.3, 6), (1, 12)])
def test_the_longest_stall_sets_the_window_however_often_it_comes(seconds, window):
    scheduler, stage = Scheduler(budget=1 << 40), Stage(in_order=True)
    scheduler.resize(2)
    for index in range(2):
        scheduler.add(Worker(index, index))
    for _ in range(5):
        slow, *others = tasks = [Task(stage, None) for _ in range(30)]
        for task in tasks:
            scheduler.submit(task)
        assert scheduler.read(slow) is None
        scheduler.elapse(seconds)
        while turns := [turn for turn in scheduler.assign() if turn.task is not slow]:
            for worker, task, _ in turns:
                scheduler.end_turn(worker, task)
                scheduler.deliver(task, "a batch", 40_000_000, 0.0)
                scheduler.finish(task)
        assert 1 + sum(len(task.results) for task in others) == window
        scheduler.end_turn(scheduler.workers[slow.worker], slow)
        for task in tasks:
            scheduler.drop(task)


@pytest.mark.parametrize("has_room", [True, False])
def test_lanes_are_shared_out_evenly_and_move_to_new_workers(has_room):
    """Workers that a cluster has no room for do not count as starting, but may come later."""
    scheduler, stage = Scheduler(budget=1 << 40), Stage(on_demand=True)
    lanes = [Task(stage, None) for _ in range(12)]
    for lane in lanes:
        scheduler.submit(lane)
    for count in (2, 4):
        scheduler.resize(count, starting=has_room)
        for index in range(len(scheduler.workers), count):
            scheduler.add(Worker(index, index))
        scheduler.resize(count)
        for lane in lanes * 2:
            scheduler.move_lanes()
            assert scheduler.read(lane) is None
            ((worker, task, _),) = scheduler.assign()
            scheduler.end_turn(worker, task)
            scheduler.deliver(task, "a batch", 1, 0.0)
            assert scheduler.read(lane) == "a batch"
        assert [len(each.tasks) for each in scheduler.workers.values()] == [12 // count] * count


@pytest.mark.seeds(5)
def test_ring_blocks_never_overlap_and_all_space_comes_back(seed):
    rng, ring, held = random.Random(seed), Ring(), []
    for _ in range(1500):
        if held and rng.random() < 0.48:
            ring.free(held.pop(rng.randrange(len(held))))
        else:
            block, _ = ring.allocate(rng.choice([1, 100, 1 << 20, 9 << 20]))
            own, start, length = block
            assert start % 64 == 0
            for segment, offset, size in held:
                assert segment != own or offset + size <= start or offset >= start + length
            held.append(block)
    for block in held:
        ring.free(block)
    assert ring.allocate(64 << 20)[0] == (0, 0, 64 << 20)
    ring.close()
