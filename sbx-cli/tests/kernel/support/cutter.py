"""Puts itself before a local backend, and cuts each connection after a random number of bytes."""

import asyncio
import json
import random
import shutil
import sys
from pathlib import Path

MOST, ADDRESS_FILE = int(sys.argv[1]), Path(sys.argv[2])


async def main():
    shutil.copy(ADDRESS_FILE, "direct.json")
    address = json.loads(ADDRESS_FILE.read_text())
    theirs = address["endpoint"].rsplit(":", 1)[1]

    async def serve(from_client, to_client):
        from_backend, to_backend = await asyncio.open_connection("127.0.0.1", theirs)
        left = random.randint(1, MOST)

        async def copy(source, sink, old, new):
            nonlocal left
            while left > 0 and (piece := await source.read(1 << 18)):
                # The URLs of jobs have the backend's port.
                sink.write(piece.replace(old, new)[:left])
                left -= len(piece)
                await sink.drain()

        ports = [f"localhost:{port}".encode() for port in (ours, theirs)]
        copies = [
            copy(from_client, to_backend, *ports),
            copy(from_backend, to_client, *ports[::-1]),
        ]
        tasks = [asyncio.create_task(each) for each in copies]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        to_client.close()
        to_backend.close()
        if left <= 0:
            print("cut", flush=True)

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    ours = server.sockets[0].getsockname()[1]
    ADDRESS_FILE.write_text(json.dumps(address | {"endpoint": f"http://127.0.0.1:{ours}"}))
    print("ready", flush=True)
    await server.serve_forever()


asyncio.run(main())
