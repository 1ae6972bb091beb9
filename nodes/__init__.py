"""The ComfyUI nodes. They return ordinary MODEL and VAE values, whose work is done in worker processes.

In ComfyUI's process:
extension     the nodes, as ComfyUI shows them
first_use     imports the rest when a node first runs
gpus          names the workers' GPUs
model_files   tells the page which family a file is of
settings      the options of the settings node
model         the MODEL: a patcher over ComfyUI's own layers, which are never loaded here
interception  routes the calls of those layers
engine        runs a forward in the workers, by copy and restore
plugins       tells other plugins' code from the rest, and names them in messages
packs         finds the node packs that are installed
model_needs   checks that ComfyUI has the private names that a model's family and features need
used_names    reads from our source which of those names a function uses
compiling     reads what a compile node asks for
status        says on a node what the workers are doing
preflight     finds a prompt's mistakes before anything samples
prompt_graph  reads a prompt, and shares its settings node
next_model    finds the model that the prompt samples with next
comfy_server  what we use of ComfyUI's server
comfy_patcher what the MODEL alone uses of ComfyUI's patcher
comfy_vae     what the VAE alone uses of ComfyUI
workers       uses a pool as ComfyUI expects: Cancel, errors, unloading
vae           the VAE

In the workers:
worker_start  imports ComfyUI, with the same flags
runner        the jobs: load ComfyUI's own model, and run it
block_methods has a block's hooks run around its other methods too
split/        splits its tokens over the ranks

In both:
weights/      loads its weights, merges their patches and places them
usage         measures how the ranks spend a run, and says so
watched       what is compared with a fresh model before each forward
comfy_compat  what these modules use of ComfyUI's internals; `split` and `weights` each have their own
comfy_names   looks up ComfyUI's names by string, and says which are gone

`extension` and what it imports load when ComfyUI starts, so they must not import diffusers.
"""
