"""Predict a video's time and memory, from traces of the real code and the rates of GPUs and links."""
