"""The fast allocator under real PyTorch. It needs a GPU, and fails without one."""

import json
import os
import subprocess
import sys
import warnings


def train(torch):
    """The losses of a small run whose batches are made on a second stream."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = [torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    prefetch, main, losses = torch.cuda.Stream(), torch.cuda.current_stream(), []
    for step in range(200):
        rows = torch.randn(256 + 64 * (step % 7), 512).pin_memory()
        with torch.cuda.stream(prefetch):
            batch = rows.cuda(non_blocking=True)
        main.wait_stream(prefetch)
        batch.record_stream(main)
        # The main stream lags, so a batch that is reused early is overwritten before it is read.
        torch.cuda._sleep(10_000_000)
        loss = (model(batch) - batch.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        del batch
    return [loss.item() for loss in losses]


def raises(text, action):
    try:
        action()
    except RuntimeError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error that says {text!r}")


def run(policy):
    import allocheck
    import torch

    if policy != "native":
        allocheck.install(policy)
    losses = train(torch)
    if policy != "native":
        assert allocheck.memory_stats()["allocation.all.allocated"] > 1000
        raises("CUDA out of memory. Tried to", lambda: torch.empty(1 << 42, device="cuda"))

        def capture():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                torch.ones(8, device="cuda")

        raises("capture", capture)
    print(json.dumps(losses))


def losses_under(policy):
    environment = {**os.environ, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return json.loads(subprocess.check_output([sys.executable, __file__, policy], env=environment))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run(sys.argv[1])
    else:
        expected = losses_under("native")
        for name in ["pytorch", "pytorch,expandable_segments:True", "documented"]:
            assert losses_under(name) == expected, f"the losses differ under {name}"
            print(f"{name}: {len(expected)} losses equal those under PyTorch's own allocator")
