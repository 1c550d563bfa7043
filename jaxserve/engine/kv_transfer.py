"""Carries the pieces of handoffs between the swap space and the front."""

from msgspec.structs import replace

from jaxserve.core.messages import Mail, Piece, Release, Reserve
from jaxserve.core.plan import Depot
from jaxserve.scheduler.scheduler import Scheduler

REPORT_BYTES = 2**28  # of pieces, after which the rest wait for the next report


class Courier:
    """A copy that is planned and not yet made may name a place that is now a parcel's, so all are made first."""

    def __init__(self, scheduler: Scheduler, depot: Depot) -> None:
        self._scheduler, self._parcels, self._depot = scheduler, scheduler.parcels, depot

    def handle(self, command: Reserve | Piece | Release) -> None:
        if isinstance(command, Reserve):
            self._parcels.reserve(command)
        elif isinstance(command, Release):
            self._parcels.release(command.parcel)
        elif (parcel := self._parcels.held.get(command.parcel)) and command.number < len(parcel.pieces):
            self._make_copies()
            if self._depot.write(parcel.pieces[command.number], command.data):
                parcel.arrived.add(command.number)

    def collect(self) -> list[Mail]:
        answers = self._parcels.answers(self._scheduler.least_urgent)
        mail: list[Mail] = [replace(one, identity=self._depot.identity()) for one in answers]
        filled, size = self._parcels.filled, 0
        while filled and size < REPORT_BYTES:
            id, left = filled[0]
            if left:
                self._make_copies()
                number = len(self._parcels.held[id].pieces) - len(left)
                mail.append(piece := Piece(id, number, self._depot.read(left.pop(0))))
                size += len(piece.data)
            else:
                mail.append(Release(filled.popleft()[0]))
        return mail

    def _make_copies(self) -> None:
        if (plan := self._scheduler.take_copies()).copies or plan.state_copies:
            self._depot.copy(plan)
