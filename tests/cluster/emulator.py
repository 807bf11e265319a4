"""gcp-storage-emulator on the given port, with an empty bucket called "bucket".

TensorStore needs objects' generations in downloads, and conditions on them. Both are added here.
"""

import socketserver
import sys
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects


def with_generations(handler):
    def handle(request, response, storage, *arguments, **options):
        query = {key: values[0] for key, values in request.query.items()}
        try:
            name = request.params.get("object_id") or query.get("name")
            generation = storage.get_file_obj(request.params["bucket_name"], name)["generation"]
            response["x-goog-generation"] = generation
        except NotFound:
            generation = "0"
        if query.get("ifGenerationMatch", generation) != generation:
            response.status = HTTPStatus.PRECONDITION_FAILED
        elif query.get("ifGenerationNotMatch") == generation != "0":
            response.status = HTTPStatus.NOT_MODIFIED
        else:
            handler(request, response, storage, *arguments, **options)

    return handle


if __name__ == "__main__":
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            if handler in (objects.get, objects.insert):
                handlers[method] = with_generations(handler)
    socketserver.TCPServer.request_queue_size = 1024  # it serves one request at a time, and clients send many
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").run()
