package sock

import "golang.org/x/sys/unix"

// QueueLink returns the link that a receive queue belongs to. It fails before
// Linux 6.8, and for a queue of another network namespace.
func QueueLink(q Queue) (LinkIndex, error) {
	return askForQueue(0, appendAttribute(nil, queueID, word(uint32(q))))
}

// HasQueues reports whether a link has receive queues that [QueueLink] knows.
func HasQueues(link LinkIndex) bool {
	found, err := askForQueue(unix.NLM_F_DUMP, appendAttribute(nil, queueLink, word(uint32(link))))
	return err == nil && found == link
}

// From linux/netdev.h.
const (
	getQueue  = 11 // NETDEV_CMD_NAPI_GET
	queueLink = 1  // NETDEV_A_NAPI_IFINDEX
	queueID   = 2  // NETDEV_A_NAPI_ID
)

// askForQueue returns the link of the first queue that the selector matches, or zero.
func askForQueue(flags uint16, selector []byte) (LinkIndex, error) {
	family, err := askGeneric(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, 0,
		appendAttribute(nil, unix.CTRL_ATTR_FAMILY_NAME, []byte("netdev\x00")))
	id := family[unix.CTRL_ATTR_FAMILY_ID]
	if err != nil || len(id) < 2 {
		return 0, err
	}
	queue, err := askGeneric(native.Uint16(id), getQueue, flags, selector)
	return LinkIndex(queue.number(queueLink, 0)), err
}

func askGeneric(family uint16, command byte, flags uint16, body []byte) (attributes, error) {
	const version = 1
	answer, err := ask(unix.NETLINK_GENERIC, family, flags, append([]byte{command, version, 0, 0}, body...), longAnswer)
	if err != nil {
		return nil, err
	}
	return parseAttributes(answer.Data[unix.GENL_HDRLEN:]), nil
}
