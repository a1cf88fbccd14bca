/* The layout of a side in tiles. docs/format.md is the definition, and has the pictures. It has one
 * part for each block of its rows:
 *
 *   | a mean for each channel | a scale for each token | codes |
 *
 * The codes are a matrix, cut into tiles of 16 outputs by 32 inputs. A product sums over the
 * inputs: channels for keys, tokens for values. So one routine serves both sides. */
#ifndef TQ_FORMAT_TILES_H
#define TQ_FORMAT_TILES_H

#include "format/blocks.h"

#define TQ_PAGE 128 /* TQ_PAGE_TOKENS */
#define TQ_TILE_OUTPUTS 16
#define TQ_TILE_INPUTS 32
#define TQ_TILE_QUADS 8  /* for each output; quad j is inputs 4j to 4j + 3, one to a byte */
#define TQ_TILE_LINE 64  /* bytes: the same word of each output */
#define TQ_MOST_PIECES 3 /* that a code is stored in */
#define TQ_EACH_BYTE 0x01010101u

enum { TQ_KEYS, TQ_VALUES, TQ_SIDES };

/* Where one block's part of a side lies, in bytes from the start of the side. */
typedef struct tq_tiled_part {
    int means;  /* `size` bfloat16 values, of the channels as they were given */
    int scales; /* TQ_PAGE bfloat16 values */
    int codes;
    int end;
} tq_tiled_part;

TQ_SHARED int tq_tiled_part_bytes(int bits, int size) {
    return 2 * size + 2 * TQ_PAGE + TQ_PAGE * size / 8 * bits;
}

TQ_SHARED tq_tiled_part tq_tiled_part_of(int bits, int dim, int block) {
    const int size = tq_block_size(dim, block * TQ_BLOCK);
    tq_tiled_part part;
    part.means = block * tq_tiled_part_bytes(bits, TQ_BLOCK);
    part.scales = part.means + 2 * size;
    part.codes = part.scales + 2 * TQ_PAGE;
    part.end = part.means + tq_tiled_part_bytes(bits, size);
    return part;
}

/* The shape of the matrix of a block of `size` channels. */
TQ_SHARED int tq_tiled_outputs(int side, int size) { return side == TQ_KEYS ? TQ_PAGE : size; }
TQ_SHARED int tq_tiled_inputs(int side, int size) { return side == TQ_KEYS ? size : TQ_PAGE; }

/* An output has `bits` words in each tile, TQ_TILE_LINE bytes apart. This is where the first lies
 * in the tile that holds `input`, in bytes from the start of the codes. */
TQ_SHARED int tq_tile_word_offset(int bits, int inputs, int output, int input) {
    const int tile = output / TQ_TILE_OUTPUTS * (inputs / TQ_TILE_INPUTS) + input / TQ_TILE_INPUTS;
    return tile * bits * TQ_TILE_LINE + output % TQ_TILE_OUTPUTS * 4;
}

/* Some bits of the four codes of a quad. Each code's are in its own byte of one word. */
typedef struct tq_code_piece {
    int word;
    int shift; /* where they start in the byte */
    int low;   /* and in the code */
    int count; /* 0: the code has no such piece */
} tq_code_piece;

TQ_SHARED tq_code_piece tq_make_piece(int word, int shift, int low, int count) {
    tq_code_piece piece;
    piece.word = word;
    piece.shift = shift;
    piece.low = low;
    piece.count = count;
    return piece;
}

/* Codes that are looked up lie in nibbles, which every processor's table lookup can take. The
 * others lie in bytes. The quads that have no room of their own fill the bits left spare. This
 * is piece `index` of quad j. */
TQ_SHARED tq_code_piece tq_code_piece_of(int bits, int j, int index) {
    const int nibble = j % 2 * 4;
    if (bits == 3 && j >= 6) return tq_make_piece(index, nibble + 3, index, 1);
    if (bits == 5 && j >= 5) {
        if (index == 0) return tq_make_piece(j - 5, 5, 0, 3);
        return tq_make_piece(index + 2, j, index + 2, 1);
    }
    if (bits == 6 && j >= 6) return tq_make_piece(3 * (j - 6) + index, 6, 2 * index, 2);
    const int count = index == 0 ? bits : 0;
    if (bits == 2) return tq_make_piece(j / 2 % 2, nibble + j / 4 * 2, 0, count);
    return bits <= 4 ? tq_make_piece(j / 2, nibble, 0, count) : tq_make_piece(j, 0, 0, count);
}

/* The piece's bits in a quad. */
TQ_SHARED uint32_t tq_piece_mask(tq_code_piece piece) {
    return TQ_EACH_BYTE * ((1u << piece.count) - 1) << piece.low;
}

/* A piece's share of its quad and of its word. Macros, so that they serve vectors too. */
#define TQ_PIECE_OF_WORD(piece, word)                                                              \
    ((word) >> ((piece).shift - (piece).low) & tq_piece_mask(piece))
#define TQ_PIECE_OF_QUAD(piece, codes)                                                             \
    (((codes) & tq_piece_mask(piece)) << ((piece).shift - (piece).low))

#endif
