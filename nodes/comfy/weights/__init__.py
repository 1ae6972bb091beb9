"""What loading, merging and placing weights use of ComfyUI's internals.

loading  its loaders, and what a patcher remembers of them
merging  its ways to merge patches into a weight
layers   how its layers hold, cast and multiply their weights
"""
