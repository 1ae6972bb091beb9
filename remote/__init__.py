"""Models that live in worker processes, and the weightless proxies that call them.

proxy         the base of all proxies: forwards a stock method, or refuses it by name
changes       detects changes in the caller that could never reach the workers
loras         a transformer proxy's LoRAs
transformer   the transformer's proxy, whose forward returns at once
async_tensor  the tensor that such a forward returns
call_settings the caller's global settings, which go with each call
step_cache    a step cache whose context and callbacks are in the caller
vae           the VAE's proxy
export        sends a model that the caller holds to the workers
model_runner  the workers' side
"""
