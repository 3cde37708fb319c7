// Feeds the simulator's KV events to llm-d-router's own subscriber, decoder and index.
// test_llm_d_router.py runs it, and says how to start the simulator.
package router

import (
	"fmt"
	"strings"
	"testing"

	"github.com/llm-d/llm-d-router/pkg/kvcache/kvblock"
)

func TestFindsEachPromptOnItsOwnPod(t *testing.T) {
	const seed = "42"
	for _, setup := range []struct {
		flags      string
		algorithm  string // the router's
		sameHashes bool
	}{
		{"--prefix-caching-hash-algo xxh64", kvblock.HashAlgorithmXXH64, true},
		{"--prefix-caching-hash-algo xxh64 --use-vllm-map-event-format", kvblock.HashAlgorithmXXH64, true},
		{"--prefix-caching-hash-algo fnv64_cbor", kvblock.HashAlgorithmCBORFNV, true},
		{"--defaults vllm", kvblock.HashAlgorithmCBORFNV, false},
	} {
		t.Run(setup.flags, func(t *testing.T) {
			r := startRouter(t, setup.algorithm, seed)
			flags := fmt.Sprintf("%s --hash-seed %s --zmq-endpoint %s", setup.flags, seed, r.listen(t))
			pods := []pod{startPod(t, flags), startPod(t, flags)}
			r.awaitEvents(t, pods...)

			// The prompts go to each pod in turn, so neighbours that shared a key would show up on both.
			words := strings.Repeat("route me ", 20)
			pictures := []object{image("cat"), {"type": "text", "text": words}, image("dog")}
			for i, prompt := range []struct {
				name string
				chat chat
			}{
				{"text", ask(model, "", words)},
				{"LoRA", ask(adapter, "", words)},
				{"salt", ask(model, "tenant", words)},
				{"images", ask(model, "", pictures)},
				{"images, LoRA and salt", ask(adapter, "tenant", pictures)},
			} {
				t.Run(prompt.name, func(t *testing.T) {
					home := pods[i%2]
					keys := r.keys(t, home, prompt.chat)
					home.answer(t, prompt.chat)
					r.awaitHolders(t, keys, map[pod]int{home: len(keys)})
					if setup.sameHashes {
						r.checkEngineHashes(t, keys)
					}
				})
			}
		})
	}
}

func TestForgetsEvictedAndClearedBlocks(t *testing.T) {
	for _, format := range []string{"--use-vllm-map-event-format=false", "--use-vllm-map-event-format=true"} {
		t.Run(format, func(t *testing.T) {
			r := startRouter(t, kvblock.HashAlgorithmXXH64, "")
			p := startPod(t, format+" --kv-cache-size 8 --max-model-len 128 --server-dev-mode --zmq-endpoint "+r.listen(t))
			r.awaitEvents(t, p)

			// Each prompt fills five blocks of the eight, and starts a sixth.
			first, second := ask(model, "", strings.Repeat("one ", 82)), ask(model, "", strings.Repeat("two ", 82))
			firstKeys, secondKeys := r.keys(t, p, first), r.keys(t, p, second)
			p.answer(t, first)
			r.awaitHolders(t, firstKeys, map[pod]int{p: 5})

			p.answer(t, second)
			r.awaitHolders(t, secondKeys, map[pod]int{p: 5})
			r.awaitHolders(t, firstKeys, map[pod]int{p: 2})

			p.post(t, "/reset_prefix_cache", nil, nil)
			r.awaitHolders(t, secondKeys, map[pod]int{})
		})
	}
}

func TestLateSubscriberCatchesUpByReplay(t *testing.T) {
	// A TCP publisher binds only a wildcard address, which would reach beyond loopback.
	events, replay := "ipc://"+t.TempDir()+"/events", "tcp://"+freeAddress(t)
	p := startPod(t, fmt.Sprintf("--zmq-endpoint %s --kv-events-replay-endpoint %s", events, replay))
	missed := []chat{ask(model, "", strings.Repeat("one ", 40)), ask(model, "", strings.Repeat("two ", 40))}
	for _, c := range missed {
		p.answer(t, c)
	}

	r := startRouter(t, kvblock.HashAlgorithmXXH64, "")
	r.dial(t, p, events, replay)
	for _, c := range missed {
		keys := r.keys(t, p, c)
		r.awaitHolders(t, keys, map[pod]int{p: len(keys)})
	}
	r.awaitEvents(t, p)
}
