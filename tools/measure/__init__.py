"""Time wan-sp beside stock diffusers or ComfyUI, and check that its results are stock's.

case, files, specimens  what is run: sizes, with random weights, inputs and model files
runner                  takes turns among a list of variants, and compares each with stock
on_ranks                a variant that is set up and timed in a pool's workers
table, machine          the outcomes as Markdown, and the machine that they came from
benchmark               the variants of `wan-sp benchmark`
selftest*               the variants of `wan-sp selftest`, and its report
delays, time_limit      how the selftest provokes races between streams, and stops a check that hangs

The scripts in `benchmarks/` are more lists of variants.
"""
