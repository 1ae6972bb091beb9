"""Listen to what a server tells the page that has queued a prompt."""

import asyncio
import uuid
from collections import defaultdict

import aiohttp

from testbed.comfyui.server import Node

TEXT = 3
"""ComfyUI's number for a binary message that holds a node's text."""


def texts_of(server, output, first_id=0):
    """Run a graph as the page does. Return the texts that were shown, by the kind of their node."""
    prompt = Node("ProbeSave", value=output, name=uuid.uuid4().hex).prompt(first_id=first_id)
    texts, client = defaultdict(list), uuid.uuid4().hex

    async def listen():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{server.url}/ws?clientId={client}") as ws,
        ):
            server.post("/prompt", {"prompt": prompt, "client_id": client})
            async for message in ws:
                if message.type == aiohttp.WSMsgType.TEXT:
                    assert message.json()["type"] != "execution_error", message.data
                    if message.json()["type"] == "execution_success":
                        return
                elif int.from_bytes(message.data[:4], "big") == TEXT:
                    end = 8 + int.from_bytes(message.data[4:8], "big")
                    texts[prompt[message.data[8:end].decode()]["class_type"]].append(
                        message.data[end:].decode()
                    )

    asyncio.run(listen())
    return texts
