"""Runs the vision tower for all the prompts that are being read, just ahead of prefill.

Every rank of the first stage has the whole tower. Batches of pieces are dealt to the ranks in turn, across requests.
Each rank decodes its batches on other threads. A step then runs at most one round, in which each rank encodes one batch
that is already decoded. So a step never waits for a file, and a rank holds about one chunk's features at any length.
"""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tpinfer import log
from tpinfer.distributed.group import Group
from tpinfer.distributed.out_of_memory import naming_out_of_memory
from tpinfer.engine.running.features import FeatureFeed
from tpinfer.engine.running.pixels import PieceBatch, PixelFeed, Pixels
from tpinfer.engine.scheduling.batches import Chunk
from tpinfer.engine.scheduling.sequence import RequestId, Sequence
from tpinfer.errors import TpinferError, reading
from tpinfer.families.base import Family
from tpinfer.families.prompt import Prompt
from tpinfer.kernels.attention import without_cudnn
from tpinfer.media.damage import DamagedFrames

#: Batches that each rank may have ahead of it before no more prompts are started: one to encode and one to decode.
BATCHES_AHEAD = 2
#: A feed that has left the tower idle for this many steps is slow. No round waits for it, and later prompts may start.
PATIENCE_STEPS = 40
#: Each feed has a decoder in the host's memory, so only this many slow ones make room for others.
MOST_SLOW_FEEDS = 8


class Decoded(NamedTuple):
    """One rank's news that it has decoded its next batch of a feed, or has failed to."""

    feed_number: int
    rank: int


class VisionTower:
    def __init__(
        self, family: Family, model: PreTrainedModel, group: Group, step_tokens: int, post: Callable[[Decoded], None]
    ) -> None:
        """`post` is called from other threads, and must bring its news to `note_decoded` on every rank."""
        self.encoder = family.encoder
        self.model = model
        self.group = group
        self.step_tokens = step_tokens
        self.post = post
        width = model.get_input_embeddings().weight.shape[1]
        self.empty = torch.empty(0, self.encoder.depth, width, dtype=family.blueprint.dtype, device=group.device)
        #: By their numbers, oldest first.
        self.feeds: dict[int, FeatureFeed] = {}
        self.feed_numbers = itertools.count()
        self.next_rank = 0
        #: For the first prompt, if its frames have been decoding while the weights loaded.
        self.head_start: PixelFeed | None = None
        self.damaged_frames = DamagedFrames()
        #: Whether the latest step ran a round.
        self.has_encoded = False
        self.encoding_seconds = 0.0

    # Feeds

    @property
    def room_for_pieces(self) -> int:
        """How many more pieces the tower needs to keep every rank busy."""
        slow = [feed for feed in self.feeds.values() if feed.num_idle_steps >= PATIENCE_STEPS][:MOST_SLOW_FEEDS]
        counted = [feed for feed in self.feeds.values() if feed not in slow]
        return BATCHES_AHEAD * self.group.size - sum(feed.num_unencoded for feed in counted)

    def open(self, sequence: Sequence, prompt: Prompt) -> None:
        """Start to decode the media of a sequence that has just been admitted, from where its cached prefix ends."""
        self._close_where(lambda feed: feed.sequence is sequence)  # from before it was preempted
        if not self.feeds:
            self.next_rank = 0
        num_cached = int(np.count_nonzero(prompt.is_media[: sequence.num_computed_tokens]))
        pixels = self.head_start or PixelFeed(self.encoder, self.group, prompt, num_cached, self.next_rank)
        self.head_start = None
        self.next_rank = (pixels.batches[-1].rank + 1) % self.group.size
        number = next(self.feed_numbers)
        self.feeds[number] = FeatureFeed(sequence, prompt, pixels, self.group, self.empty)
        self._post_when_decoded(number)

    def note_decoded(self, news: Decoded) -> None:
        if news.feed_number in self.feeds:
            self.feeds[news.feed_number].decoded_ranks.add(news.rank)

    def close_unused(self) -> None:
        """Close the feeds of sequences that have read all their media, have ended or have been preempted."""
        self._close_where(lambda feed: not (feed.sequence.is_running and feed.sequence.needs_features))
        if self.encoding_seconds and not self.feeds:
            log.detail(f"The vision tower: {self.encoding_seconds:.2f} s")
            self.encoding_seconds = 0.0

    def close(self) -> None:
        self._close_where(lambda feed: True)
        if self.head_start:
            self.head_start.close()
        self.head_start = None

    def _close_where(self, is_done: Callable[[FeatureFeed], bool]) -> None:
        for number, feed in list(self.feeds.items()):
            if is_done(feed):
                feed.pixels.close()
                del self.feeds[number]

    def _post_when_decoded(self, number: int) -> None:
        feed = self.feeds[number]
        if self.group.rank in feed.next_batch:
            news = Decoded(number, self.group.rank)
            post = self.post  # the callback must not keep the model alive
            feed.pixels.upcoming.add_done_callback(lambda _: post(news))

    # Encoding

    def encode(self) -> dict[RequestId, TpinferError]:
        """Run a round if one is due, and tell each sequence how far it is ready.

        Returns the errors of sequences whose media could not be read or encoded.
        """
        self.close_unused()
        chosen = self._choose_round()
        self.has_encoded = bool(chosen)
        errors = self._run_round(chosen) if chosen else {}
        if not chosen and not self._holds_a_chunk():
            for feed in self.feeds.values():
                feed.num_idle_steps += 1
        self._mark_ready()
        return errors

    def _holds_a_chunk(self) -> bool:
        num_ready = sum(feed.ready_end - feed.sequence.num_computed_tokens for feed in self.feeds.values())
        return num_ready >= self.step_tokens

    def _choose_round(self) -> dict[int, int]:
        """Return, by rank, the oldest feed for which it has a decoded batch. Empty if no round should run now."""
        if not self.feeds or self._holds_a_chunk():
            return {}
        chosen = {}
        for rank in range(self.group.size):
            due = [number for number, feed in self.feeds.items() if feed.is_due(rank)]
            decoded = [number for number in due if rank in self.feeds[number].decoded_ranks]
            if decoded:
                chosen[rank] = decoded[0]
            elif any(self.feeds[number].num_idle_steps < PATIENCE_STEPS for number in due):
                return {}  # this rank will soon have work, and a round takes as long with it as without
        return chosen

    def _mark_ready(self) -> None:
        """Prefill gets whole chunks or whole prompts, so one request's chunks do not depend on how fast it decodes."""
        holds_a_chunk = self._holds_a_chunk()
        has_more_to_encode = bool(self._choose_round())
        for feed in self.feeds.values():
            is_ready = holds_a_chunk or not (feed.num_unencoded or has_more_to_encode)
            feed.sequence.num_ready_tokens = feed.ready_end if is_ready else 0

    @torch.inference_mode()
    def _run_round(self, chosen: dict[int, int]) -> dict[RequestId, TpinferError]:
        started = time.perf_counter()
        number = chosen.get(self.group.rank)
        failure = None
        damage = None
        if number is not None:
            feed = self.feeds[number]
            index = feed.next_batch[self.group.rank]
            try:
                feed.held[index] = self._encode_batch(feed.batches[index], feed.pixels)
            except Exception as error:
                failure = self.group.sendable(error)
            damage = DamagedFrames.found_in(feed.batches[index].visual.media)
        errors = {}
        for rank, (rank_error, rank_damage) in enumerate(self.group.all_gather_object((failure, damage))):
            if rank_damage:
                self.damaged_frames.add(rank_damage)
            if rank_error:
                errors[self.feeds[chosen[rank]].sequence.request_id] = rank_error
            elif rank in chosen:
                self.feeds[chosen[rank]].note_encoded(rank)
        if number is not None and not failure:
            self._post_when_decoded(number)
        self.encoding_seconds += time.perf_counter() - started
        return errors

    def _encode_batch(self, batch: PieceBatch, pixel_feed: PixelFeed) -> Tensor:
        world = self.group.world
        visual = batch.visual
        with reading(visual.media.name), naming_out_of_memory("decoding frames", "--max-pixels", world):
            pixels = pixel_feed.take()
        with self.group.patiently(), naming_out_of_memory("the vision tower", "--max-pixels", world), without_cudnn():
            features = self.encoder.encode(self.model, visual, self._on_device(pixels))
        # Some towers end each call on a video with a feature that only the video's last piece has a token for.
        if len(features) < batch.num_tokens or (len(features) > batch.num_tokens and not visual.samples):
            raise TpinferError(
                f"{visual.media.name}: the vision tower gave {len(features)} features for {batch.num_tokens} tokens."
            )
        return features[: batch.num_tokens].to(self.empty.dtype).contiguous()

    def _on_device(self, pixels: Pixels) -> Pixels:
        for key, value in pixels.items():
            if isinstance(value, Tensor):
                pixels[key] = value.to(self.group.device, self.empty.dtype if value.is_floating_point() else None)
        return pixels

    # Reading

    @torch.inference_mode()
    def take_features(self, chunks: tuple[Chunk, ...], sequences: dict[RequestId, Sequence]) -> list[Tensor]:
        """Return [placeholders, depth, hidden] for each chunk of a prompt that has media."""
        feeds = {feed.sequence.request_id: feed for feed in self.feeds.values()}
        features = []
        for chunk in chunks:
            sequence = sequences[chunk.request_id]
            if chunk.start < sequence.media.stop:
                features.append(feeds[chunk.request_id].take(int(chunk.is_media.sum())))
            elif sequence.media and chunk.start < sequence.num_prompt_tokens:
                features.append(self.empty)  # the text after the media may hold markers that go with it
        return features
