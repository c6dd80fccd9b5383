"""Hands an ACP agent its mail, and acknowledges only what its model has read.

The protocol has no receipts, and an agent whose turn is cancelled may drop a prompt or a tool's
result. So a letter passes through three stages. It is with the agent once it has been handed over,
with the model once the agent has made another request, and read once the model has produced output.
"""

from ..inbox import Inbox, Letter


class Mail:
    def __init__(self, inbox: Inbox, *, sees_requests: bool) -> None:
        """`sees_requests` says whether the agent calls its model through the gateway."""
        self.inbox = inbox
        self.read: list[Letter] = []
        """These are acknowledged once the agent's session is saved with them."""
        self._sees_requests = sees_requests
        self._texts: dict[Letter, str] = {}
        self._with_agent: list[Letter] = []
        self._with_model: list[Letter] = []

    @property
    def waiting(self) -> list[Letter]:
        """The letters that have not been handed over."""
        gone = {*self._with_agent, *self._with_model, *self.read}
        return [letter for letter in self.inbox.unread if letter not in gone]

    def has_steer(self) -> bool:
        return any(letter.steers for letter in self.waiting)

    def has_ordinary_mail(self) -> bool:
        return any(not letter.steers for letter in self.waiting)

    async def hand_over(self, *, with_steers: bool) -> list[str]:
        """The texts of the next letters. Only a prompt carries steers, and no tool result does."""
        upcoming = await self.inbox.next_letters()
        texts = {
            letter: await self.inbox.text_of(letter)
            for letter in upcoming
            if letter in self.waiting and (with_steers or not letter.steers)
        }
        letters = [letter for letter in self.waiting if letter in texts]  # Calls may overlap.
        (self._with_agent if self._sees_requests else self._with_model).extend(letters)
        texts = {letter: text for letter, text in texts.items() if letter in letters}
        self._texts |= texts
        return list(texts.values())

    def note_model_request(self) -> None:
        self._with_model += self._with_agent
        self._with_agent = []

    def note_model_output(self) -> None:
        self.read += self._with_model
        self._with_model = []

    def read_in_this_turn(self) -> list[str]:
        unread = {*self._with_agent, *self._with_model}
        return [text for letter, text in self._texts.items() if letter not in unread]

    def note_turn_ended(self, *, was_cancelled: bool) -> None:
        """After a cancelled turn, the letters that may have been dropped are handed over again."""
        if not was_cancelled:
            self.read += [*self._with_model, *self._with_agent]
        self._with_agent, self._with_model, self._texts = [], [], {}

    async def acknowledge(self, letters: list[Letter]) -> None:
        await self.inbox.settle(letters)
        self.read = [letter for letter in self.read if letter not in letters]
