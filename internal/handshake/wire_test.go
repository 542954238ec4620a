package handshake

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
)

// version1 is the wire format that released peers speak. It never changes.
var version1 = map[string]message{
	"52444d4e010100000004000000000000" + "00000000000000000000ffff0a0000019c40" + "20010db80000000000000000000000020050": {
		kind: announce, ring: 256 << 10,
		ends: fabric.Ends{Local: netip.MustParseAddrPort("10.0.0.1:40000"), Remote: netip.MustParseAddrPort("[2001:db8::2]:80")},
	},
	"52444d4e010200000000004000000000" + "010203":           {kind: ack, ring: 64, token: token{1, 2, 3}},
	"52444d4e010300000000000000000000" + "076d656d6c6f636b": {kind: decline, code: reason.Memlock},
	"52444d4e0104": {kind: seen},
	"52444d4e010500000000000000000000" + "0462757379": {kind: withdraw, code: reason.Busy},
	"52444d4e010600000000000000000000" + "09":         {kind: grant, token: token{9}},
}

func TestMessagesKeepTheirFormat(t *testing.T) {
	for text, m := range version1 {
		assert.Equal(t, text+strings.Repeat("0", 2*fabric.MessageSize-len(text)), hex.EncodeToString(m.encode()[:]))
		got, err := decode(m.encode())
		require.NoError(t, err)
		assert.Equal(t, m, got)
	}
}

func TestProofKeepsItsFormat(t *testing.T) {
	got := proof(token{1, 2, 3}, []byte("shm"))
	assert.Equal(t, "7b38589af2ba23efe9afaadb4fbee40aad087055919940028a5e8b5d88f8acfc", hex.EncodeToString(got[:]))
}

func TestALaterVersionCanDeclineAndUseThePadding(t *testing.T) {
	b := message{kind: decline, code: reason.Version}.encode()
	b[4] = 7
	m, err := decode(b)
	require.NoError(t, err)
	assert.Equal(t, reason.Version, m.code)

	b = message{kind: seen}.encode()
	b[6], b[12], b[95] = 1, 2, 3
	m, err = decode(b)
	require.NoError(t, err)
	assert.Equal(t, message{kind: seen}, m)

	m, err = decode(message{kind: withdraw, code: "\x1b[2Jnew-code"}.encode())
	require.NoError(t, err)
	assert.Equal(t, reason.SetupFailed, m.code)
}

func FuzzDecode(f *testing.F) {
	for _, m := range version1 {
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
