"""Shard a video's tokens over the ranks: each rank owns the same patches of every frame.

Those patches, side by side, form a *thin video* one patch high, which the stock forward accepts
as it is.

Shapes:  B batch    C channels    F latent frames    H, W latent rows and columns
         P patches in a frame     k this rank's patches in a frame    ph, pw patch size
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from wan_sp.models.transformer.frame_metadata import FrameMetadata
from wan_sp.sp_backend.attention.token_order import TokenOrder
from wan_sp.sp_backend.attention.vote import Vote
from wan_sp.sp_backend.collectives import all_gather, all_to_all
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import split, within


@dataclass(frozen=True)
class TokenLayout:
    """Which tokens each rank owns in one forward, with the functions that shard inputs and gather outputs."""

    group: Group
    video: torch.Size
    """(B, C, F, H, W)"""
    patch: tuple[int, int, int]
    fp8_exchange: bool = False
    frame_metadata: FrameMetadata = FrameMetadata()  # noqa: RUF009 - it is frozen
    vote: Vote = field(kw_only=True, compare=False)

    @property
    def grid(self) -> tuple[int, int, int]:
        """The number of tokens along time, rows and columns. As in stock, partial patches are dropped."""
        frames, rows, columns = (size // side for size, side in zip(self.video[2:], self.patch, strict=True))
        return frames, rows, columns

    @property
    def shares(self) -> tuple[range, ...]:
        """Each rank's patches in a frame."""
        return split(range(self.grid[1] * self.grid[2]), self.group.speeds)

    @property
    def tokens(self) -> tuple[int, ...]:
        """How many tokens each rank owns."""
        return tuple(self.grid[0] * len(share) for share in self.shares)

    @property
    def token_order(self) -> TokenOrder:
        return TokenOrder(self.grid[0], tuple(map(len, self.shares)))

    @property
    def padded_local_slice(self) -> slice:
        """The patches that this rank runs.

        Stock layers refuse an empty video, so a rank that owns nothing runs the first patch. That
        never enters attention or the output.
        """
        return within(self.shares[self.group.rank] or range(1))

    def split_video(self, video: Tensor) -> Tensor:
        """(B, C, F, H, W) -> (B, C, F, ph, k x pw)"""
        return self._patches(video)[..., self.padded_local_slice, :].flatten(4)

    def split_control(self, control: Tensor) -> Tensor:
        """Shard VACE's control. If it is smaller than the video, stock aligns it with the first tokens."""
        if control.shape[3:] == self.video[3:]:
            return self.split_video(control)
        patches = self._patches(control).transpose(2, 3).flatten(3, 4)  # (B, C, ph, all patches, pw)
        frames = patches.split(self.grid[1] * self.grid[2], dim=3)
        return torch.cat([frame[:, :, None, :, self.padded_local_slice] for frame in frames], dim=4).flatten(
            4
        )

    def _patches(self, video: Tensor) -> Tensor:
        """(B, C, F, H, W) -> (B, C, F, ph, P, pw)"""
        _, ph, pw = self.patch
        rows, columns = video.shape[3] // ph, video.shape[4] // pw
        video = video[..., : rows * ph, : columns * pw]
        return video.unflatten(4, (columns, pw)).unflatten(3, (rows, ph)).transpose(3, 4).flatten(4, 5)

    def gather_video(self, thin: Tensor) -> Tensor:
        """(B, C, F, ph, k x pw) -> (B, C, F, H, W), on every rank."""
        sizes = [len(share) for share in self.shares]
        own = thin.unflatten(4, (-1, self.patch[2]))[..., : sizes[self.group.rank], :]
        patches = all_gather(own, sizes, 4, self.group)
        return patches.unflatten(4, self.grid[1:]).transpose(3, 4).flatten(5).flatten(3, 4)

    def split_sequence(self, sequence: Tensor) -> Tensor:
        """(B, F x P, ...) -> (B, F x k, ...)"""
        return sequence.unflatten(1, (self.grid[0], -1))[:, :, self.padded_local_slice].flatten(1, 2)

    def gather_sequence(self, own: Tensor) -> Tensor:
        """(B, F x k, ...) -> (B, F x P, ...), on every rank."""
        sizes = [len(share) for share in self.shares]
        by_frame = own.unflatten(1, (self.grid[0], -1))[:, :, : sizes[self.group.rank]]
        return all_gather(by_frame, sizes, 2, self.group).flatten(1, 2)

    def in_rank_order(self, sequence: Tensor) -> Tensor:
        """(B, F x P, ...) -> the same, with the first rank's tokens first."""
        by_frame = sequence.unflatten(1, (self.grid[0], -1))
        return torch.cat([by_frame[:, :, within(share)].flatten(1, 2) for share in self.shares], 1)

    def split_faces(self, faces: Tensor) -> Tensor:
        """Shard Animate's face video (B, C, frames, H, W) by frames, since each is encoded alone."""
        own = split(range(faces.shape[2]), self.group.speeds)[self.group.rank]
        return faces[:, :, within(own or range(1))]

    def gather_motion(self, own: Tensor, frames: int) -> Tensor:
        """(B, this rank's frames, D) -> (B, frames, D). Backward: the sum, since every rank uses them all."""
        shapes = [(len(own), len(share), own.shape[2]) for share in split(range(frames), self.group.speeds)]
        return torch.cat(
            all_to_all([own[:, : shapes[self.group.rank][1]]] * len(shapes), shapes, self.group), 1
        )

    def split_timestep(self, timestep: Tensor) -> Tensor:
        """Shard a timestep for each token, as the 5B model has. One for the whole video stays as it is."""
        if timestep.ndim < 2 or timestep.shape[1] == 1:
            return timestep
        return self.split_sequence(timestep)
