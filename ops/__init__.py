"""The kernels that both hosts use.

It is not named `kernels`: in the clone's folder, transformers would import it as Hugging Face's package.
"""
