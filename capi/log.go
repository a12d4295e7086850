package main

// #include "front.h"
import "C"

import (
	"context"
	"log/slog"
	"slices"
)

// callersLog is a slog.Handler that gives each record to a callback as one line.
type callersLog struct {
	log, user uintptr
	level     slog.Level // the header's levels are slog's
	gate      *gate
	attrs     []slog.Attr
}

func (l callersLog) Enabled(_ context.Context, level slog.Level) bool { return level >= l.level }

func (l callersLog) WithGroup(string) slog.Handler { return l }

func (l callersLog) WithAttrs(attrs []slog.Attr) slog.Handler {
	l.attrs = slices.Concat(l.attrs, attrs)
	return l
}

func (l callersLog) Handle(_ context.Context, record slog.Record) error {
	record = record.Clone()
	record.AddAttrs(l.attrs...)
	line := record.Message
	for attr := range record.Attrs {
		line += " " + attr.String()
	}
	var b block
	defer b.free()
	text := b.text(line)
	return l.gate.callBack("log", func() C.int {
		C.epc_log(C.uintptr_t(l.log), C.uintptr_t(l.user), C.int64_t(record.Level), text)
		return 0
	})
}
