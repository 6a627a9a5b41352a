"""Speculative decoding: one pass over the streamed weights verifies many drafted tokens.

A drafter guesses how each row goes on, and a pass gives the model's logits after the text and after
every guess. Tokens are sampled from those in order, until one differs from its guess:

    text      the cat        guesses   sat on a
    sampled   sat on the     so the pass yields three tokens, and "a" is dropped

`Sampling.verify` keeps the model's own distribution, so a bad drafter costs only time.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jinfinity.config import Config
from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import format_size
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.inference.decoding import PASS_WIDTHS, Decoder
from jinfinity.inference.drafts import Drafter, DraftSource, Lookup, ModelDrafter
from jinfinity.inference.report import Usage
from jinfinity.inference.sampling import Guess, NewToken, Sampling
from jinfinity.inference.sizing import longest_pass, with_budgets
from jinfinity.memory.budgets import Budgets, budgets
from jinfinity.models.base import Model

# A pass's logits may take this fraction of the smaller budget.
_LOGITS_SHARE = 1 / 8
# A draft is deep enough once the chance that all of it is accepted is below this.
_FULL_CHANCE = 0.1
# A guess that is this likely is always verified, since a pass has other costs than its reads.
_SURE_CHANCE = 0.8
# What a pass's outcome still counts for after one more pass.
_MEMORY = 0.8


class Depth:
    """Chooses how many tokens to draft, from the share of recent guesses that were accepted."""

    def __init__(self) -> None:
        self._accepted = 2.0
        self._tried = 3.0

    def __call__(self, cost: float = 0) -> int:
        """`cost` is the part of a plain pass's cost that each guess adds, for its own experts."""
        rate = self._accepted / self._tried
        depths = [width - 1 for width in PASS_WIDTHS]
        depth = next((x for x in depths if rate**x < _FULL_CHANCE), depths[-1])
        if cost < _FULL_CHANCE:
            return depth
        # A guess is worth that only while it is that likely to be accepted.
        return max(sum(rate**x >= min(cost, _SURE_CHANCE) for x in range(1, depth + 1)), 1)

    def update(self, accepted: float, tried: float) -> None:
        """Takes a pass's counts for an average row. Guesses after a wrong one are never tried."""
        if tried:
            self._accepted = _MEMORY * self._accepted + accepted
            self._tried = _MEMORY * self._tried + tried


class Speculation:
    """A model and its drafter, decoding a batch within one pair of budgets until `close`.

    Args:
        limits: The most tokens to add to each row.
    """

    def __init__(
        self,
        model: Model,
        draft: DraftSource,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        config: Config,
        sampling: Sampling,
    ) -> None:
        self._limits = limits
        self._sampling = sampling
        self._steps = [0] * len(prompts)
        self._depth = Depth()
        total = budgets(config, DeviceMesh(None).local)
        appends = max(limits) - 1
        column_bytes = 4 * len(prompts) * model.vocab_size
        most = int(_LOGITS_SHARE * min(total)) // column_bytes
        self._drafter: Drafter
        with contextlib.ExitStack() as stack:
            if isinstance(draft, Model):
                self._drafter = ModelDrafter(
                    draft, model.vocab_size, prompts, appends, config, sampling
                )
            else:
                self._drafter = Lookup(prompts)
            stack.callback(self._drafter.close)
            device, host = self._drafter.memory
            slots = max(map(len, prompts)) + appends
            most = min(most, longest_pass(model, len(prompts), slots, total.device_memory - device))
            widest = int(np.clip(most, PASS_WIDTHS[0], PASS_WIDTHS[-1]))
            # The host holds a pass's logits, and the distributions that its guesses came from.
            self._taken = Budgets(device, host + 2 * widest * column_bytes)
            left = Budgets(*(max(x - y, 1) for x, y in zip(total, self._taken, strict=True)))
            with self._explained():
                self._decoder = Decoder(
                    model, prompts, appends, with_budgets(config, left), widest=widest
                )
            stack.callback(self._decoder.close)
            self._stack = stack.pop_all()

    @property
    def usage(self) -> Usage:
        return self._decoder.usage.with_reads(self._drafter.read_bytes)

    def passes(self, ends: Sequence[int]) -> Iterator[list[NewToken]]:
        """Yields the tokens of each pass, until every row reaches its limit or an end token."""
        rows = range(len(self._limits))
        new_tokens = self._accept(self._decoder.logits[:, None], dict.fromkeys(rows, ()), ends)
        yield new_tokens
        while running := [x.row for x in {x.row: x for x in new_tokens}.values() if not x.is_last]:
            guesses = self._drafter.draft({row: self._count(row) for row in running}, self._steps)
            logits = self._verify(guesses)
            new_tokens = self._accept(logits, guesses, ends)
            # The budgets have room for those of one pass only.
            del logits, guesses
            yield new_tokens

    def close(self) -> None:
        self._stack.close()

    def _count(self, row: int) -> int:
        """How many tokens to draft for a row. A pass yields one more than it accepts."""
        left = self._limits[row] - self._steps[row] - 1
        depth = self._depth(self._decoder.weights.routed_share)
        return min(depth, self._decoder.room(row), left)

    def _verify(self, guesses: Mapping[int, list[Guess]]) -> np.ndarray:
        """The logits after each text and guess. It drops guesses until their pass fits."""
        while True:
            drafts = {row: [x.token for x in found] for row, found in guesses.items()}
            try:
                with self._explained():
                    return self._decoder.predict(drafts, verifies=True)
            except BudgetError as error:
                if not (width := self._decoder.narrow()):
                    raise
                if width == 1:
                    warnings.warn(f"There is no room to verify a draft. {error}", stacklevel=1)
            for row, found in guesses.items():
                del found[self._decoder.room(row) :]

    def _accept(
        self, logits: np.ndarray, guesses: Mapping[int, Sequence[Guess]], ends: Sequence[int]
    ) -> list[NewToken]:
        """Samples each row's tokens up to the first that was not guessed, and adds them to it."""
        new_tokens = []
        outcomes = []
        for row, found in guesses.items():
            for guess, column in zip([*found, None], logits[row], strict=False):
                step = self._steps[row]
                if guess is None:
                    token = self._sampling.choose(column, row, step)
                else:
                    token = self._sampling.verify(column, guess, row, step)
                    outcomes.append(token == guess.token)
                self._steps[row] += 1
                is_last = token in ends or step + 1 == self._limits[row]
                new_tokens.append(NewToken(row, token, is_last))
                if is_last:
                    break
                self._decoder.extend(row, token)
                self._drafter.extend(row, token)
                if guess is None or token != guess.token:
                    break
        self._depth.update(sum(outcomes) / len(guesses), len(outcomes) / len(guesses))
        return new_tokens

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Says, in a refusal of the model's share of the budgets, where the rest went."""
        try:
            yield
        except BudgetError as error:
            device, host = map(format_size, self._taken)
            raise BudgetError(
                f"{error} Those figures leave out the {device} of device_memory and {host} of "
                "host_memory that drafting takes, so add these too, or leave out draft."
            ) from None
