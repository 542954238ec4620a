//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/hashicorp/yamux"

	"github.com/go-rdma/rdma/internal/testkit/lab/agent"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

// agentArg makes this program the agent inside a guest.
const agentArg = "-guest-agent"

// runAgent sets the guest up, and then runs what the runner asks for.
func runAgent() error {
	ports, _ := filepath.Glob("/dev/vport*p1")
	if site.Current() == 0 || len(ports) != 1 {
		return errors.New(agentArg + " is for the runner's own use in a guest")
	}
	if err := configure(site.Current()); err != nil {
		return err
	}
	peer, err := net.Listen("unix", site.PeerSocket)
	if err != nil {
		return err
	}
	compiler, err := net.Listen("unix", site.BuildSocket)
	if err != nil {
		return err
	}
	port, err := os.OpenFile(ports[0], os.O_RDWR, 0)
	if err != nil {
		return err
	}
	// A write waits for the port to be connected, where a read would see EOF.
	if _, err := port.Write([]byte{0}); err != nil {
		return err
	}
	session, err := yamux.Server(port, sessionConfig())
	if err != nil {
		return err
	}
	go relay(peer, session, toPeer)
	go relay(compiler, session, toCompiler)
	for {
		stream, err := session.Accept()
		if err != nil {
			return err
		}
		go agent.Serve(stream)
	}
}

func configure(g site.Guest) error {
	script := fmt.Sprintf(`
		cd /proc/sys
		echo guest%[1]d >kernel/hostname
		echo 1 >net/ipv4/conf/all/arp_ignore
		echo 0 >net/ipv6/conf/%[2]s/accept_dad
		ip -batch - <<-END
			link set lo up
			link set %[2]s mtu %[3]d up
			link set %[6]s up
			address add %[4]s dev %[2]s
			address add %[5]s dev %[2]s
			address add %[7]s dev %[6]s
		END
		rdma link add %[8]s type rxe netdev %[2]s`,
		g, site.RDMAInterface, site.MTU, g.Prefix(), g.Prefix6(), site.PlainInterface, g.PlainPrefix(), site.Device)
	_, err := output(context.Background(), "", "sh", "-ec", script)
	return err
}

// relay passes the connections of tests on to the runner.
func relay(l net.Listener, session *yamux.Session, to destination) {
	for {
		c, err := l.Accept()
		if err != nil {
			progress("%v", err)
			return
		}
		stream, err := session.Open()
		if err == nil {
			_, err = stream.Write([]byte{byte(to)})
		}
		if err != nil {
			_ = c.Close()
			continue
		}
		go join(c, stream)
	}
}
