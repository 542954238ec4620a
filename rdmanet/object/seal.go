package object

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"reflect"
)

// Seal returns the arena as bytes for [Open], in place. They end with the
// description of T, for which the arena needs room. They are valid until the arena
// is next changed; then seal it again. Since they are the arena's own memory, it
// refuses an arena in which a lock is held.
func Seal[T any](a *Arena, root Ref[T]) ([]byte, error) {
	of, err := layoutOf(reflect.TypeFor[T]())
	if err != nil {
		return nil, err
	}
	b, err := a.block(root.at, of, sealedArena)
	if err != nil {
		return nil, err
	}
	if len(of.trailer) > cap(b)-len(b) {
		return nil, fmt.Errorf("%w: sealing needs %d bytes, and the arena has %d free; make a larger one", ErrTooLarge, len(of.trailer), cap(b)-len(b))
	}
	return append(b, of.trailer...), nil
}

// Open returns the arena in bytes that start with those from [Seal], and its root.
// It uses them in place, so they must start at a multiple of 8, as those from make
// and from an rma region do. The arena is full.
func Open[T any](sealed []byte) (*Arena, Ref[T], error) {
	of, err := layoutOf(reflect.TypeFor[T]())
	if err != nil {
		return nil, Ref[T]{}, err
	}
	size, root, err := of.checkSealed(sealed)
	if err != nil {
		return nil, Ref[T]{}, err
	}
	a, err := arenaOver(sealed[:size])
	if err != nil {
		return nil, Ref[T]{}, err
	}
	a.words = a.words[:size/wordSize]
	return a, Ref[T]{at: root}, nil
}

func (of *layout) checkSealed(b []byte) (size int, root place, err error) {
	cut := fmt.Errorf("%w: the arena is cut short at %d bytes; pass all that Seal returned", ErrCorrupt, len(b))
	if len(b) < headerSize {
		return 0, 0, cut
	}
	header := [headerSize]byte(b)
	if size, root, err = readHeader(&header); err != nil {
		return 0, 0, err
	}
	_, err = readPreamble(bytes.NewReader(b[min(size, len(b)):]), sealedArena, of.description)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = cut
	}
	return size, root, err
}
