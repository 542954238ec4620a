package handshake

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
)

var samples = []message{
	{
		kind: announce, ring: 256 << 10,
		ends: fabric.Ends{Local: netip.MustParseAddrPort("10.0.0.1:40000"), Remote: netip.MustParseAddrPort("[2001:db8::2]:80")},
	},
	{kind: ack, ring: 64, token: token{1, 2, 3}},
	{kind: decline, code: reason.Memlock},
	{kind: seen},
	{kind: withdraw, code: reason.Busy},
	{kind: grant, token: token{9}},
}

func TestMessagesArriveAsTheyWereSent(t *testing.T) {
	all := slices.Clone(samples)
	for _, code := range reason.Codes() {
		all = append(all, message{kind: decline, code: code})
	}
	for _, m := range all {
		got, err := decode(m.encode())
		require.NoError(t, err)
		assert.Equal(t, m, got)
	}
}

func TestProofDependsOnTokenAndSession(t *testing.T) {
	want := proof(token{1}, []byte("one"))
	assert.NotEqual(t, want, proof(token{2}, []byte("one")))
	assert.NotEqual(t, want, proof(token{1}, []byte("two")))
}

func TestAnotherVersionCanOnlyDecline(t *testing.T) {
	for _, m := range samples {
		b := m.encode()
		b[len(magic)] = version + 1
		got, err := decode(b)
		if m.kind == decline {
			require.NoError(t, err)
			assert.Equal(t, m, got)
		} else {
			require.Error(t, err)
			assert.Equal(t, reason.Version, reason.Of(err).Code)
		}
	}
}

func TestNoTextOfThePeerBecomesACode(t *testing.T) {
	m, err := decode(message{kind: withdraw, code: "\x1b[2Jnew-code"}.encode())
	require.NoError(t, err)
	assert.Equal(t, reason.SetupFailed, m.code)
}

func FuzzDecode(f *testing.F) {
	for _, m := range samples {
		f.Add(m.encode()[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var b fabric.Message
		copy(b[:], data)
		m, err := decode(&b)
		if err != nil {
			return
		}
		again, err := decode(m.encode())
		require.NoError(t, err)
		require.Equal(t, m, again)
		require.True(t, m.ring.Valid() || m.kind != announce && m.kind != ack)
		require.True(t, m.code == "" || m.code.Remedy() != "")
	})
}
