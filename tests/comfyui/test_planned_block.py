"""The planner stands in for ComfyUI's block, which it cannot import. Their counts must agree."""

import pytest

LATENTS_480P = (21, 60, 104)


def real_and_planned(mesh, ranks, exchange):
    """The FLOPs, the element-wise bytes and the bytes sent of one 14B block: of three blocks, less two."""
    import os
    from unittest import mock

    import numpy as np

    from testbed.comfyui.split_cost import FULL_SIZE, META, Work, on_meta
    from wan_sp.sp_backend.group import Group, Transfer
    from wan_sp.sp_backend.rates import GroupRates
    from wan_sp.tools.planner.tracing import TransformerTracer
    from wan_sp.tools.planner.workload import ForwardWorkload

    def real(layers):
        sent = []

        class Unconnected(Group):
            def start_all_to_all(self, send, sizes, *_):
                sent.append(sizes[1] * send.itemsize)
                return Transfer(self)

            def start_send_recv(self, send, receive):
                sent.append(send[1].nbytes)
                return Transfer(self)

        case = on_meta("t2v", LATENTS_480P, **FULL_SIZE | {"num_layers": layers})
        group = Unconnected(META, (0, 1))
        group.state.exchange = exchange
        with Work() as work:
            case.stock() if ranks == 1 else case.split(group)
        del work.bytes["linear"], work.bytes["scaled_dot_product_attention"]  # They are bound by FLOPs.
        return np.array([work.flops, work.bytes.total(), sum(sent)], float)

    def planned(layers):
        tracer = TransformerTracer(ForwardWorkload({"num_layers": layers}, LATENTS_480P, in_comfyui=True))
        with mock.patch.dict(os.environ, WAN_SP_EXCHANGE=exchange):
            trace = tracer.trace((1.0,) * ranks, 0, GroupRates(1, 1, 1, 1))
        moved = trace.work["elementwise"]
        return np.array([trace.work.total() - moved, moved, trace.sent], float)

    return [(count(3) - count(2)).tolist() for count in (real, planned)]


@pytest.mark.parametrize(("ranks", "exchange"), [(1, "auto"), (2, "ulysses"), (2, "input")])
def test_the_planned_block_does_the_work_of_the_real_one(workers, ranks, exchange):
    real, planned = workers(1).run(real_and_planned, ranks, exchange)[0]
    assert planned == pytest.approx(real, rel=0.01)
