"""An input's costs before its first stage: the time to decode it here, and the cost of each way to send it to a peer.

A large input may take longer to decode than to run, and longer still to send.
"""

from collections.abc import Mapping

from edgenet.fabric.core.execution.queues import Job
from edgenet.fabric.wire.tensors import CodecCost

# The weight of the newest time in a moving average.
SMOOTHING = 0.1
FREE = CodecCost(0, 0, 0)


class Decoding:
    def __init__(self, costs: Mapping[str, CodecCost], is_loss_allowed: bool) -> None:
        """`costs` covers the model's input as tensors (`raw`), and each kind of copy at the model's size."""
        self._costs = costs
        self._copies = [name for name in costs if name != "raw" and (is_loss_allowed or name != "resized_jpeg")]
        # By the bit length of an input's size: the average time to decode, and when such an input was last decoded.
        self._times: dict[int, tuple[float, float]] = {}
        self.usual_ms = 0.0

    def took(self, job: Job, ms: float, now_ms: float) -> None:
        self.usual_ms += SMOOTHING * (ms - self.usual_ms)
        if not self._as_copy(job):
            size = job.input_bytes.bit_length()
            before_ms, _ = self._times.get(size, (ms, now_ms))
            # The first decode is slow, and so is a decode during a pause. So a shorter time gets more weight.
            self._times[size] = before_ms + (SMOOTHING if ms > before_ms else 0.5) * (ms - before_ms), now_ms

    def forget(self, before_ms: float) -> None:
        """Decays old times. Otherwise, after one long pause, no input of that size would be decoded here again."""
        self._times = {
            size: (ms if at_ms >= before_ms else 0.9 * ms, at_ms) for size, (ms, at_ms) in self._times.items()
        }

    def ms(self, job: Job) -> float:
        """The time to decode the job's input on this node."""
        if copy := self._as_copy(job):
            return job.token.share * copy.unpack_ms
        size = job.input_bytes.bit_length()
        if size in self._times or not self._times:
            return self._times.get(size, (0.0,))[0]
        nearest = min(self._times, key=lambda known: abs(known - size))
        return self._times[nearest][0] * min(2.0, 2.0 ** (size - nearest))

    def forms(self, job: Job) -> dict[str, CodecCost]:
        """The cost of each codec. `raw` is the original file, which the peer decodes. For a copy, this node decodes."""
        decode_ms, copies = self.ms(job), self._copies if job.is_encoded else []
        forms = {"raw": CodecCost(len(job.data), 0.0, decode_ms)} if isinstance(job.data, bytes) else {}
        for name in copies:
            copy, share = self._costs[name], job.token.share
            forms[name] = CodecCost(share * copy.size, decode_ms + share * copy.pack_ms, share * copy.unpack_ms)
        return forms or {"raw": self._costs.get("raw", FREE)}

    def _as_copy(self, job: Job) -> CodecCost | None:
        """Returns the codec's cost if the input came from a peer as a reduced copy, or else None."""
        codec = job.token.tensors[0].codec if job.data is None and job.token.tensors else "raw"
        return None if codec == "raw" else self._costs.get(codec)
