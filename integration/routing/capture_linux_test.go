package routing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// traffic counts the packets that a host has sent on one cable.
type traffic struct {
	RoCE, Encrypted int
	// Packets that show the secret.
	SecretOnRoCE, SecretElsewhere int
}

// capture is a host's traffic by interface.
type capture map[string]traffic

const wireGuardPort = 51820

// captureRole answers each request with what the host has sent since the last.
// It leaves out received packets, among which the kernel shows decrypted ones.
func captureRole([]string) error {
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, int(all))
	if err != nil {
		return err
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20); err != nil {
		return err
	}
	cables := map[int]string{}
	for _, name := range []string{rdmaLink, plainLink} {
		link, err := net.InterfaceByName(name)
		if err != nil {
			return err
		}
		cables[link.Index] = name
	}
	return answer(func(struct{}) (capture, error) { return drain(fd, cables) })
}

func drain(fd int, cables map[int]string) (capture, error) {
	seen, buf := capture{}, make([]byte, 128<<10)
	for {
		n, from, err := unix.Recvfrom(fd, buf, 0)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		if err != nil {
			return nil, err
		}
		link := from.(*unix.SockaddrLinklayer)
		if name, ok := cables[link.Ifindex]; ok && link.Pkttype == unix.PACKET_OUTGOING {
			seen[name] = seen[name].with(buf[:n])
		}
	}
	stats, err := unix.GetsockoptTpacketStats(fd, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	if err == nil && stats.Drops > 0 {
		err = fmt.Errorf("the capture missed %d packets", stats.Drops)
	}
	return seen, err
}

func (t traffic) with(packet []byte) traffic {
	const rocePort = 4791
	var protocol byte
	var body []byte
	switch packet[0] >> 4 {
	case 4:
		protocol, body = packet[9], packet[packet[0]&15*4:]
	case 6:
		protocol, body = packet[6], packet[40:]
	}
	toPort := func(port uint16) bool {
		return protocol == unix.IPPROTO_UDP && binary.BigEndian.Uint16(body[2:]) == port
	}
	switch {
	case toPort(rocePort):
		t.RoCE++
	case toPort(wireGuardPort), protocol == unix.IPPROTO_ESP:
		t.Encrypted++
	}
	switch {
	case !bytes.Contains(packet, []byte(secret)):
	case toPort(rocePort):
		t.SecretOnRoCE++
	default:
		t.SecretElsewhere++
	}
	return t
}
