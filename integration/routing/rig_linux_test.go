package routing

import (
	"cmp"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

const (
	rdmaLink, plainLink = site.RDMAInterface, site.PlainInterface
	user                = 1000
)

// policy is a pair of shell commands that change a host and change it back. They
// know the host as $me, $me6 and $plain, the other as $you, $you6 and $gateway,
// their numbers as $n and $m, and the server's port as $port. $out and $in select
// that port in packets that leave and arrive.
type policy struct{ apply, revert string }

func (p policy) and(q policy) policy {
	return policy{p.apply + "\n" + q.apply, q.revert + "\n" + p.revert}
}

// end is one end of a connection.
type end struct {
	policy policy
	socket socket
	root   bool   // the socket's options need privileges, or the policy is for a user
	cgroup string // see cgroupRole
}

// link is one connection to make.
type link struct {
	to             netip.Addr // by default, the server's IPv4 address on the RDMA network
	client, server end
	busy           bool // see order
}

// host is a guest with its capture, and its peers by user.
type host struct {
	lab.Host
	variables string
	capture   *lab.Process
	peers     map[bool]*lab.Process
}

type rig struct {
	client, server *host
	port           uint16
}

// nextPort keeps tests off each other's TIME_WAIT states.
var nextPort uint16 = 7000

func newRig(t *testing.T) *rig {
	here, peer := lab.Guests(t)
	start := func(me, you lab.Host, out, in string) *host {
		return &host{
			Host: me,
			variables: fmt.Sprintf("me=%v me6=%v plain=%v you=%v you6=%v gateway=%v n=%d m=%d out=\"%s $port\" in=\"%s $port\"\n",
				me.Addr(), me.Addr6(), me.PlainAddr(), you.Addr(), you.Addr6(), you.PlainAddr(),
				me.Addr().As4()[3], you.Addr().As4()[3], out, in),
			capture: me.Start(t, "capture", lab.Options{}),
			peers: map[bool]*lab.Process{
				false: me.Start(t, "peer", lab.Options{User: user}),
				true:  me.Start(t, "peer", lab.Options{}),
			},
		}
	}
	return &rig{client: start(here, peer, "dport", "sport"), server: start(peer, here, "sport", "dport")}
}

// apply puts the link's policies in force, for a port of its own, until the test ends.
func (r *rig) apply(t *testing.T, l link) {
	nextPort += 2
	r.port = nextPort
	for h, p := range map[*host]policy{r.client: l.client.policy, r.server: l.server.policy} {
		if p != (policy{}) {
			variables := fmt.Sprintf("port=%d\n%s", r.port, h.variables)
			h.Change(t, variables+p.apply, variables+p.revert)
		}
	}
}

func (h *host) peer(t *testing.T, e end) *lab.Process {
	if e.cgroup != "" {
		return h.Start(t, "cgroup", lab.Options{Args: []string{e.cgroup}})
	}
	return h.peers[e.root]
}

// side is what one host says of a connection, and what it has sent meanwhile.
type side struct {
	outcome
	sent capture
}

func (r *rig) take(t *testing.T) (client, server capture) {
	send(t, r.client.capture, struct{}{})
	send(t, r.server.capture, struct{}{})
	return receive[capture](t, r.client.capture), receive[capture](t, r.server.capture)
}

// settle waits for the last packets of earlier connections.
func (r *rig) settle(t *testing.T) {
	for deadline := time.Now().Add(testnet.Patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if client, server := r.take(t); client[rdmaLink].RoCE+server[rdmaLink].RoCE == 0 {
			return
		}
	}
	t.Fatal("RoCE packets keep coming without a connection")
}

// connect makes a connection, which carries the secret both ways.
func (r *rig) connect(t *testing.T, l link, port uint16) (client, server side) {
	addr := netip.AddrPortFrom(cmp.Or(l.to, r.server.Addr()), port)
	dialer, listener := r.client.peer(t, l.client), r.server.peer(t, l.server)
	send(t, listener, order{Listen: true, Addr: addr, Socket: l.server.socket, Busy: l.busy})
	require.Equal(t, "listening", listener.Line(t))
	r.settle(t)
	send(t, dialer, order{Addr: addr, Socket: l.client.socket, Busy: l.busy})
	client.outcome, server.outcome = receive[outcome](t, dialer), receive[outcome](t, listener)
	client.sent, server.sent = r.take(t)
	t.Logf("client: %+v\nserver: %+v", client, server)
	return client, server
}

// requireRDMA also shows that the capture finds the secret where it is not protected.
func (r *rig) requireRDMA(t *testing.T, l link, port uint16) {
	t.Helper()
	client, server := r.connect(t, l, port)
	for _, s := range []side{client, server} {
		require.Equal(t, rdmanet.RDMA.String(), s.Transport, s.Reason)
		assert.Positive(t, s.sent[rdmaLink].SecretOnRoCE)
	}
}

// requireTCP requires a connection that gives these reasons, and has put nothing on RDMA.
func (r *rig) requireTCP(t *testing.T, l link, onClient, onServer rdmanet.ReasonCode) (client, server side) {
	t.Helper()
	client, server = r.connect(t, l, r.port)
	assert.Equal(t, onClient, client.Code, client.Reason)
	assert.Equal(t, onServer, server.Code, server.Reason)
	for _, s := range []side{client, server} {
		assert.Equal(t, rdmanet.TCP.String(), s.Transport)
		assert.Zero(t, s.sent[rdmaLink].SecretOnRoCE, "payload on RDMA")
	}
	return client, server
}

func assertEncrypted(t *testing.T, sides ...side) {
	t.Helper()
	for _, s := range sides {
		a, b := s.sent[rdmaLink], s.sent[plainLink]
		assert.Zero(t, a.SecretOnRoCE+a.SecretElsewhere+b.SecretOnRoCE+b.SecretElsewhere, "payload in the clear")
		assert.Positive(t, a.Encrypted+b.Encrypted)
	}
}

func assertNoRoCE(t *testing.T, sides ...side) {
	t.Helper()
	for _, s := range sides {
		assert.Zero(t, s.sent[rdmaLink].RoCE, "RoCE packets")
	}
}
