"""The scheduler is fed events, and its decisions are read."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llama_gateway.serving.queueing import AGEING, Line
from llama_gateway.serving.scheduler import LINGER, PATIENCE, Grant, Load, Pause, Place, Scheduler

HIGH, NORMAL, LOW = range(3)


class World:
    """Carries decisions out, keeps its own account of them, and refuses those that are unsound."""

    def __init__(self, max_loaded=1, slots=(1, 1), pinned=(), idle_unload=None):
        self.scheduler, self.now = Scheduler(max_loaded), 1.0
        self.places = self.scheduler.places
        for n, count in enumerate(slots):
            self.places.append(Place(f"model{n}", Line(count), n not in pinned, idle_unload))
        self.place_of, self.running, self.begun, self.asked = {}, [], set(), []
        self.loading, self.ready, self.leaving, self.loads = [], [], [], []

    def decide(self):
        for decision in self.scheduler.decide(self.now):
            (subject,) = decision
            if isinstance(decision, Grant):
                assert subject not in self.running and self.place_of[subject] in self.ready
                self.running.append(subject)
                self.begun.add(subject)
            elif isinstance(decision, Pause):
                assert subject in self.running and subject.pausable
                assert any(
                    t.priority < subject.priority for t in self.place_of[subject].line.waiting
                )
            elif isinstance(decision, Load):
                assert subject not in self.loading + self.ready + self.leaving
                self.loading.append(subject)
                self.loads.append(subject)
            else:
                assert not any(self.place_of[ticket] is subject for ticket in self.begun)
                (self.ready if subject in self.ready else self.loading).remove(subject)
                self.leaving.append(subject)

    def submit(self, priority=NORMAL, model=0, width=1):
        ticket = self.scheduler.submit(self.places[model], priority, width, self.now)
        self.place_of[ticket] = self.places[model]
        self.decide()
        return ticket

    def end(self, ticket):
        self.scheduler.leave(self.place_of.pop(ticket), ticket, self.now)
        self.begun.discard(ticket)
        self.running = [other for other in self.running if other is not ticket]
        self.decide()

    def requeue(self, ticket, width=1):
        self.running.remove(ticket)
        self.scheduler.requeue(self.place_of[ticket], ticket, width, self.now)
        self.decide()

    def allow_pause(self, ticket):
        ticket.pausable = True
        self.decide()

    def wait(self, seconds):
        self.now += seconds
        self.decide()

    def settle(self):
        """Every load and unload that is under way finishes."""
        while self.leaving or self.loading:
            if self.leaving:
                self.scheduler.unloaded(self.leaving.pop())
            else:
                self.ready.append(self.loading.pop())
                self.scheduler.set_ready(self.ready[-1], True, self.now)
            self.decide()

    def serve_in_turn(self):
        order = []
        while self.place_of:
            assert self.now < 10_000, "a request never ends"
            self.settle()
            if self.running:
                order.append(self.running[0])
                self.end(order[-1])
            self.wait(0.1)
        return order


class AnyEvents(RuleBasedStateMachine):
    @initialize(max_loaded=st.integers(1, 2), idle_unload=st.sampled_from([None, 5]))
    def begin(self, max_loaded, idle_unload):
        self.world = World(max_loaded, (1, 3, 2, 1), pinned=[3], idle_unload=idle_unload)

    @rule(priority=st.integers(0, 2), model=st.integers(0, 3), width=st.sampled_from([1, 1, 0, 3]))
    def submit(self, priority, model, width):
        self.world.submit(priority, model, width)

    @precondition(lambda self: self.world.place_of)
    @rule(data=st.data())
    def finish_or_leave(self, data):
        self.world.end(data.draw(st.sampled_from(list(self.world.place_of))))

    @precondition(lambda self: self.world.running)
    @rule(data=st.data())
    def reach_a_safe_point(self, data):
        ticket = data.draw(st.sampled_from(self.world.running))
        self.world.allow_pause(ticket)
        if ticket.asked_to_pause:
            self.world.requeue(ticket)

    @precondition(lambda self: self.world.ready)
    @rule(data=st.data())
    def crash(self, data):
        world, place = self.world, data.draw(st.sampled_from(self.world.ready))
        world.ready.remove(place)
        world.loading.append(place)
        world.scheduler.set_ready(place, False, world.now)
        for ticket in list(place.line.running):
            world.requeue(ticket, place.line.slots)

    @rule(model=st.integers(0, 3))
    def unload_on_request(self, model):
        self.world.places[model].must_unload = True
        self.world.decide()

    @rule()
    def settle(self):
        self.world.settle()

    @rule(seconds=st.sampled_from([0.1, 1, 30]))
    def wait(self, seconds):
        self.world.wait(seconds)

    @invariant()
    def slots_and_memory_are_never_overdrawn(self):
        world = self.world
        for place in world.places:
            held = [ticket for ticket in world.running if world.place_of[ticket] is place]
            assert set(held) == set(place.line.running)
            assert sum(ticket.width for ticket in held) <= place.line.slots
        present = world.loading + world.ready + world.leaving
        assert sum(place.swappable for place in present) <= world.scheduler.max_loaded

    def teardown(self):
        if world := getattr(self, "world", None):
            world.serve_in_turn()
            assert all(
                place.is_idle and place.line.free == place.line.slots for place in world.places
            )


TestAnyEvents = AnyEvents.TestCase
TestAnyEvents.settings = settings(max_examples=200, stateful_step_count=60)


def test_priority_first_and_then_arrival():
    world = World()
    tickets = [world.submit(priority) for priority in (LOW, NORMAL, HIGH, NORMAL, HIGH)]
    assert [tickets.index(ticket) for ticket in world.serve_in_turn()] == [2, 4, 1, 3, 0]


def test_waiting_raises_priority_but_never_twice_in_a_row():
    world = World()
    old = [world.submit(LOW) for _ in range(3)]
    world.wait(3 * AGEING)
    urgent = [world.submit(HIGH) for _ in range(2)]
    assert world.serve_in_turn() == [old[0], urgent[0], old[1], urgent[1], old[2]]


def test_paused_ticket_gets_a_turn_under_steady_urgent_requests():
    world = World()
    long = world.submit(NORMAL)
    world.settle()
    world.allow_pause(long)
    assert not long.asked_to_pause
    urgent = [world.submit(HIGH), world.submit(HIGH)]
    assert long.asked_to_pause
    world.requeue(long)
    while world.running != [long]:
        assert world.now < 5
        world.wait(0.3)
        urgent.append(world.submit(HIGH))
        world.end(urgent.pop(0))


def test_only_as_many_pause_as_are_needed_and_the_request_lapses():
    world = World(slots=[2])
    normal, low = world.submit(NORMAL), world.submit(LOW)
    world.settle()
    world.allow_pause(normal)
    world.allow_pause(low)
    urgent = world.submit(HIGH)
    assert (normal.asked_to_pause, low.asked_to_pause) == (False, True)
    world.end(urgent)
    assert not low.asked_to_pause


def test_model_answers_before_it_is_evicted():
    world = World()
    first = world.submit(LOW, model=0)
    world.wait(0.1)
    second = world.submit(HIGH, model=1)
    world.wait(10 * PATIENCE)
    assert world.serve_in_turn() == [first, second]


def test_requests_for_a_loaded_model_are_served_together():
    world = World()
    for n in range(10):
        world.submit(model=n % 2)
    world.serve_in_turn()
    assert world.loads == world.places


def test_busy_model_keeps_another_out_only_so_long():
    world = World()
    current = world.submit(model=0)
    other = world.submit(model=1)
    while world.running != [other]:
        world.settle()
        world.end(current)
        world.wait(LINGER / 2)
        current = world.submit(model=0)
        world.settle()
        assert world.now < PATIENCE + 2
    assert world.now >= PATIENCE


def test_least_recently_used_goes_first_and_pinned_stays():
    world = World(max_loaded=2, slots=[1] * 4, pinned=[3])
    for model in (3, 0, 1, 0, 2):
        world.submit(model=model)
        world.serve_in_turn()
    assert sorted(place.name for place in world.ready) == ["model0", "model2", "model3"]
