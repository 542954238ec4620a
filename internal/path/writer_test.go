package path

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMarkerThatHasNotBegunIsNotOwed(t *testing.T) {
	var w Writer
	p, _ := w.Propose()
	require.True(t, w.Accept(p, marker))
	w.Begin(5, 1)
	require.Zero(t, w.Sent(0, nil))
	assert.Equal(t, Armed, w.State())
	assert.False(t, w.Owes())
	assert.Zero(t, w.Run())
}

func TestNothingIsProposedDuringASend(t *testing.T) {
	var w Writer
	_, n := w.Begin(2*MaxSend, 0)
	require.Equal(t, MaxSend, n)
	_, ok := w.Propose()
	assert.False(t, ok)
}

func TestOpeningEndsWhereBytesAreUnknown(t *testing.T) {
	var w Writer
	for _, known := range []string{"abc", "", "ghi"} {
		w.Begin(3, 0)
		w.Sent(3, []byte(known))
	}
	assert.Equal(t, "abc", string(w.Opening()))
}

func TestLinkRecordThatWasCutIsCompletedAndLeadsToItsLink(t *testing.T) {
	var w Writer
	p, _ := w.Propose()
	require.True(t, w.Accept(p, marker))
	prefix, _ := w.Begin(5, 1)
	w.Sent(len(prefix)-3, nil)
	require.False(t, w.Owes())

	rest, payload := w.Begin(5, 0)
	require.Len(t, rest, 3)
	require.Zero(t, payload)
	w.Sent(3, nil)
	assert.Equal(t, OnLink, w.State())
	assert.EqualValues(t, 1, w.Run())
}
