package verbs

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOwnersHearOnlyOfTheirOwnFatalEvents(t *testing.T) {
	pair, cq := &QueuePair{context: &Context{name: "stand-in"}}, new(CompletionQueue)
	id := &ID{channel: new(EventChannel)}
	var heard error
	id.SetOwner(IDOwner{Event: func(Event) {}, Fail: func(err error) { heard = err }})
	watch := &pairWatch{id: id, pair: pair, send: cq, receive: cq}

	for _, e := range []AsyncEvent{
		{Type: AsyncPortError},
		{Type: AsyncQueuePairFatal, QueuePair: new(QueuePair)},
		{Type: AsyncAccessError},
		{Type: AsyncCompletionQueueError, CompletionQueue: new(CompletionQueue)},
	} {
		watch.put(e)
		assert.NoError(t, heard, e.Type)
	}
	assert.False(t, cq.failed.Load())
	for _, e := range []AsyncEvent{
		{Type: AsyncDeviceFatal},
		{Type: AsyncQueuePairFatal, QueuePair: pair},
		{Type: AsyncInvalidRequest, QueuePair: pair},
		{Type: AsyncAccessError, QueuePair: pair},
		{Type: AsyncCompletionQueueError, CompletionQueue: cq},
	} {
		heard = nil
		watch.put(e)
		assert.ErrorIs(t, heard, syscall.ECONNABORTED, e.Type)
	}
	assert.True(t, cq.failed.Load())
}
