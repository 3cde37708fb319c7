"""The frontend's side of vLLM's engine protocol, for messages that no real frontend would send."""

from array import array
from itertools import count

import msgpack
import zmq

from app.engine_core.messages import Envelope, Output

EOS = 2


class Frontend:
    def __init__(self, address="tcp://127.0.0.1:0", num_clients=1):
        self._context = zmq.Context()
        self._call_ids = count(1)
        self.handshake = self._bind(zmq.ROUTER, address)
        self.address = self.handshake.last_endpoint.decode()
        self.inputs = [self._bind(zmq.ROUTER) for _ in range(num_clients)]
        self.outputs = [self._bind(zmq.PULL) for _ in range(num_clients)]
        self.ready_responses = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)

    def greet(self, num_engines=1):
        addresses = {
            name: [socket.last_endpoint.decode() for socket in sockets]
            for name, sockets in (("inputs", self.inputs), ("outputs", self.outputs))
        }
        for _ in range(2 * num_engines):
            identity, message = self.handshake.recv_multipart()
            if msgpack.unpackb(message)["status"] == "HELLO":
                self.handshake.send_multipart([identity, msgpack.packb({"addresses": addresses})])
        for socket in self.inputs:
            self.ready_responses = [msgpack.unpackb(socket.recv_multipart()[1]) for _ in range(num_engines)]

    def send(self, kind, payload, *frames, engine=0, client=0):
        data = payload if isinstance(payload, bytes) else msgpack.packb(payload)
        self.inputs[client].send_multipart([engine.to_bytes(2, "little"), bytes([kind]), data, *frames])

    def add(self, request_id, prompt=(5, 6, 7), *, engine=0, client=0, lora=None, salt=None, **params):
        tokens = ["uint32", [len(prompt)], 1]
        request = [request_id, tokens, None, params, None, 0.0, lora, salt, None, None, None, client]
        self.send(0, request, array("I", prompt).tobytes(), engine=engine, client=client)

    def receive(self, client=0):
        envelope = Envelope(*msgpack.unpackb(self.outputs[client].recv()))
        return envelope._replace(outputs=[Output(*output) for output in envelope.outputs])

    def outputs_until_finished(self, request_id, client=0):
        outputs = []
        while not outputs or outputs[-1].finish_reason is None:
            envelope = self.receive(client)
            outputs += [output for output in envelope.outputs if output.request_id == request_id]
        assert request_id in envelope.finished_requests
        return outputs

    def generate(self, request_id, *prompt, **options):
        self.add(request_id, *prompt, **options)
        return self.outputs_until_finished(request_id, options.get("client", 0))

    def call(self, method, *arguments):
        """The result, or the failure's message. What arrives before it is kept in `meanwhile`."""
        self.send(3, [0, call_id := next(self._call_ids), method, arguments])
        self.meanwhile = []
        while not (envelope := self.receive()).utility_output:
            self.meanwhile += envelope.outputs
        answered_id, failure, result = envelope.utility_output
        assert (answered_id, envelope.outputs, envelope.scheduler_stats) == (call_id, [], None)
        return failure or result[1]

    def _bind(self, kind, address="tcp://127.0.0.1:0"):
        socket = self._context.socket(kind)
        socket.rcvtimeo = 20_000
        socket.bind(address)
        return socket
